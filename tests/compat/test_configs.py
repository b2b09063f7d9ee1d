"""Every model config that TencentPretrain ships builds and trains."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pretrainer.compat.tencentpretrain import model_keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.media.config import Patches
from pretrainer.models.build import build_on_meta
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.objectives.config import OBJECTIVES

from support import losses, succeed, thorough
from tencent_files import tencent_corpus, word_list

SIZES = {
    "layers_num": 1,
    "decoder_layers_num": 1,
    "hidden_size": 16,
    "emb_size": 16,
    "heads_num": 2,
    "feedforward_size": 16,
    "attention_head_size": 8,
    "local_kv_heads_num": 1,
    "feature_size": 8,
    "image_height": 16,
    "image_width": 16,
    "patch_size": 8,
    "conv_channels": [16, 32],
}
# The vocabulary size and millions of parameters, from the models' papers and cards.
PUBLISHED = {
    "bert/base": (30522, 110.1),
    "albert/base": (30000, 11.8 + 3.84),  # this config unties its output matrix
    "gpt2/medium": (50257, 354.8),
    "llama2/70b": (32000, 68976.6),
    "t5/11b": (32128, 11307.3),
    "t5-v1_1/base": (32128, 247.6),
    "bart/large": (50265, 406.3),
    "bloom/175b": (250880, 176247.2),
}


def processor_of(config):
    return config.get("data_processor", "dalle" if "image_tokenizer" in config else "siamese")


def configs(reference):
    paths = sorted(reference.glob("configs/*/*.json"))
    assert len(paths) == 68
    return {
        f"{x.parent.name}/{x.stem.removesuffix('_config')}": json.loads(x.read_text())
        for x in paths
    }


@pytest.mark.integration
def test_every_config_builds_at_its_full_size(reference):
    for name, config in configs(reference).items():
        settings = Settings({}, config)
        processor = processor_of(config)
        objective = OBJECTIVES[processor]
        tokens, millions = PUBLISHED.get(name, (21128, None))
        vocab_size = 0 if objective.requirements.modality == "images" else tokens
        requirements = objective.static_model_requirements(
            processor, vocab_size, 50, ("a", "b") if "cls" in objective.heads else ()
        )
        requirements = replace(
            requirements, dual=processor == "siamese", bins=80 if processor == "s2t" else 0
        )
        if "images" in objective.requirements.modality:
            requirements = replace(
                requirements,
                patches=Patches.parse(model_keys.image_section(settings)),
                target_vocab_size=512,
            )
        model = build_on_meta(
            compose(ModelConfig.parse(model_keys.model_section(settings)), requirements, 1, 1)
        )
        assert model.arch.hidden_size == config.get("stream_0", config)["hidden_size"], name
        assert not millions or model.num_parameters / 1e6 == pytest.approx(millions, abs=0.1), name


def shrink(config):
    small = {
        key: shrink(x) if key.startswith("stream") else SIZES.get(key, x)
        for key, x in config.items()
    }
    return small | (
        {"image_tokenizer": {"image_vocab_size": 8}} if "image_tokenizer" in config else {}
    )


@pytest.mark.integration
@pytest.mark.parametrize("selection", ["first", *thorough("others")])
def test_every_pretraining_config_trains_at_a_tiny_size(reference, selection):
    """Train the first config of each data processor and encoder, or all the others.

    Configs that differ only in size become identical when shrunk, and run only once.
    """
    distinct = {
        json.dumps(shrink(x), sort_keys=True) for x in configs(reference).values() if "target" in x
    }
    first = {}
    for text in sorted(distinct):
        config = json.loads(text)
        first.setdefault((processor_of(config), config.get("encoder")), text)
    selected = set(first.values()) if selection == "first" else distinct - set(first.values())
    vocabulary = ["--vocab_path", word_list()]
    for number, text in enumerate(sorted(selected)):
        Path("config.json").write_text(text)
        processor = processor_of(json.loads(text))
        corpus = tencent_corpus(processor)
        flags = ["--corpus_path", corpus, "--data_processor", processor, "--seq_length", 24]
        succeed("tencentpretrain", "preprocess", *vocabulary, *flags)
        flags = ["--config_path", "config.json", "--total_steps", 2, "--batch_size", 2]
        result = succeed(
            "tencentpretrain", "pretrain", *vocabulary, *flags, "--output_model_path", number
        )
        assert len(losses(Path(result["config"]["out"]))) == 2, text
