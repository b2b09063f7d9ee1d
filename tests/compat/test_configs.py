import json
from dataclasses import replace
from pathlib import Path

import pytest
from their_files import their_corpus, word_list

from pretrainer.compat.tencentpretrain import model_settings
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.media.config import Patches
from pretrainer.models.build import build_on_meta
from pretrainer.models.compose import compose
from pretrainer.models.config import ModelConfig
from pretrainer.objectives.config import OBJECTIVES

from support import losses, succeed

SIZES = {
    "layers_num": 1,
    "decoder_layers_num": 1,
    "hidden_size": 16,
    "emb_size": 16,
    "heads_num": 2,
}
SIZES |= {
    "feedforward_size": 16,
    "attention_head_size": 8,
    "local_kv_heads_num": 1,
    "feature_size": 8,
}
SIZES |= {"image_height": 16, "image_width": 16, "patch_size": 8, "conv_channels": [16, 32]}
# From the models' papers and cards, in millions.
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


def configs(theirs):
    paths = sorted(theirs.glob("configs/*/*.json"))
    assert len(paths) == 68
    return {
        f"{x.parent.name}/{x.stem.removesuffix('_config')}": json.loads(x.read_text())
        for x in paths
    }


def test_every_config_builds_at_its_full_size(theirs):
    for name, config in configs(theirs).items():
        settings, kind = Settings({}, config), OBJECTIVES[processor := processor_of(config)]
        tokens, millions = PUBLISHED.get(name, (21128, None))
        needs = kind.declared(
            processor, tokens * (kind.modality != "images"), 50, ("a", "b") * ("cls" in kind.heads)
        )
        needs = replace(needs, dual=processor == "siamese", bins=80 * (processor == "s2t"))
        if "images" in kind.modality:
            needs = replace(
                needs,
                patches=Patches.parse(model_settings.image_keys(settings)),
                target_vocab_size=512,
            )
        model = build_on_meta(
            compose(ModelConfig.parse(model_settings.model_keys(settings)), needs, 1, 1)
        )
        assert model.arch.hidden_size == config.get("stream_0", config)["hidden_size"], name
        assert not millions or model.num_parameters / 1e6 == pytest.approx(millions, abs=0.1), name


def shrunk(config):
    small = {
        key: shrunk(x) if key.startswith("stream") else SIZES.get(key, x)
        for key, x in config.items()
    }
    return small | (
        {"image_tokenizer": {"image_vocab_size": 8}} if "image_tokenizer" in config else {}
    )


@pytest.mark.parametrize("part", range(2))
def test_shrunk_every_config_with_a_target_trains(theirs, part):
    """The sizes of a family shrink to one config, which is run once."""
    distinct = {
        json.dumps(shrunk(x), sort_keys=True) for x in configs(theirs).values() if "target" in x
    }
    vocabulary = ["--vocab_path", word_list()]
    for number, text in list(enumerate(sorted(distinct)))[part::2]:
        Path("config.json").write_text(text)
        processor = processor_of(json.loads(text))
        corpus = their_corpus(processor)
        flags = ["--corpus_path", corpus, "--data_processor", processor, "--seq_length", 24]
        succeed("tencentpretrain", "preprocess", *vocabulary, *flags)
        flags = ["--config_path", "config.json", "--total_steps", 2, "--batch_size", 2]
        result = succeed(
            "tencentpretrain", "pretrain", *vocabulary, *flags, "--output_model_path", number
        )
        assert len(losses(Path(result["config"]["out"]))) == 2, text
