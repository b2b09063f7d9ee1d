"""TencentPretrain's `preprocess.py` and `pretrain.py` command lines."""

import json
import os
import pickle
import re
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from support import command, final_weights, losses, refused, spawn, step_lines, succeed
from tencent_files import config_file, tencent_corpus, word_list

pytestmark = pytest.mark.integration

DECODER = {"decoder": "transformer", "decoder_layers_num": 1, "tgt_embedding": ["word", "pos"]}
MODELS = {
    "lm": {"mask": "causal"},
    "prefixlm": {"mask": "causal_with_prefix"},
    "mt": DECODER,
    "t5": DECODER,
}
NOT_FOR_TRAINING = (
    r"--(corpus_path|processes_num|(tgt_)?seq_length|dup_factor) \S+|--dynamic_masking"
)


def preprocess(processor="mlm", *extra):
    flags = [
        "--corpus_path",
        tencent_corpus(processor),
        "--vocab_path",
        word_list(),
        "--seq_length",
        24,
    ]
    return succeed(
        "tencentpretrain", "preprocess.py", *flags, "--data_processor", processor, *extra
    )


def pretrain(*extra):
    flags = [
        "--vocab_path",
        "vocab.txt",
        "--config_path",
        config_file(),
        "--output_model_path",
        "m.bin",
    ]
    return ["tencentpretrain", "pretrain.py", *flags, "--total_steps", 4, "--batch_size", 2, *extra]


def config_of(*extra):
    return succeed(*pretrain(*extra, "--dry_run"))["config"]


@pytest.mark.parametrize("processor", ["bert", "cls", "lm", "mlm", "mt", "prefixlm", "t5"])
def test_pickled_datasets_and_their_raw_corpora_train(reference, processor):
    shutil.copytree(
        reference / "datasets" / processor, ".", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    os.chmod(".", 0o755)
    typed = Path("flags.txt").read_text().split()
    flags = re.sub(NOT_FOR_TRAINING, "", " ".join(typed)).split()
    flags += [
        "--config_path",
        config_file("c.json", **MODELS.get(processor, {})),
        "--learning_rate",
        3e-3,
    ]
    argv = [
        "tencentpretrain",
        "pretrain",
        *flags,
        "--batch_size",
        8,
        "--output_model_path",
        "m.bin",
    ]
    result = succeed(*argv, "--total_steps", 30)
    curve = losses(Path(result["config"]["out"]))
    assert sum(curve[-5:]) < 0.9 * sum(curve[:5]) and Path("m.bin-30/config.json").is_file()
    stored = json.loads(Path("examples.json").read_text())
    rows = Path(result["config"]["data"]["train"][0]["path"]).read_text().splitlines()
    assert json.loads(rows[0])["inputs"][:5] == stored[0][0][0][:5]
    assert len(rows) == sum(len(example[0][0]) > 1 for example in stored)
    succeed("tencentpretrain", "preprocess", *typed)
    assert succeed(*argv, "--total_steps", 2)["step"] == 2


@pytest.mark.parametrize("processor", ["llm_sft", "llm_pretrain", "cls_mlm"])
def test_the_processors_without_a_shipped_config_train(processor):
    preprocess(processor)
    extra = ["--mask", "causal"] if processor.startswith("llm") else []
    assert succeed(*pretrain(*extra))["step"] == 4


def test_the_printed_config_reproduces_the_run_and_saves_are_named_by_step():
    preprocess("mlm", "--span_masking", "--span_max_length", 3)
    Path("m.bin-4").write_text("an earlier model")
    argv = pretrain(
        "--total_steps=9", "--accum", 2, "--save_checkpoint_steps", 4, "--log_path", "log"
    )
    printed = command(*argv, "--report_steps", 4).out.partition("\nloss:")[0]
    config = yaml.safe_load(printed)
    assert config["objective"]["span_max_length"] == 3 and config["optim"]["correct_bias"] is False
    assert (config["train"]["steps"], config["train"]["batch_size"]) == (4, 4)
    assert sorted(map(str, Path().glob("m.bin*"))) == [
        "m.bin",
        "m.bin-4",
        "m.bin-4.old-1",
        "m.bin-9",
        "m.bin.runs",
    ]
    assert [
        x["step"] for x in map(json.loads, Path("log").read_text().splitlines()) if "loss" in x
    ] == [2, 4]
    Path("native.yaml").write_text(printed)
    succeed("train", "native.yaml", "out=native")
    succeed("export", "native/weights/step-2", "half")
    for native, name in (("native/model", "m.bin-9"), ("half", "m.bin-4")):
        assert (
            Path(native, "model.safetensors").read_bytes()
            == Path(name, "model.safetensors").read_bytes()
        )
    assert transformers.AutoModelForMaskedLM.from_pretrained("m.bin-9").config.hidden_size == 32
    assert succeed(*argv)["resumed_from"] == 4
    longer = succeed(*argv, "--total_steps", 12, "--resume_from_checkpoint", config["out"])
    assert (longer["resumed_from"], longer["step"]) == (4, 6)
    before = final_weights(Path(config["out"]))
    tuned = succeed(
        *pretrain("--pretrained_model_path", "m.bin-12", "--use_lora", "--learning_rate", 0.01)
    )
    changed = [
        k
        for k, x in final_weights(Path(tuned["config"]["out"])).items()
        if not torch.equal(x, before[k])
    ]
    assert sorted(name.split(".")[-2] for name in changed) == ["query", "value"]


def test_a_flag_overrides_the_config_which_overrides_the_default():
    preprocess()
    other = config_file("other.json", scheduler="tri_stage", learning_rate=0.5, decay=0.25)
    config = config_of(
        "--config_path", other, "--learning_rate", 0.1, "--tie_weights", "false", "--layers_num", 3
    )
    assert [config["optim"][x] for x in ("lr", "schedule", "decay", "warmup")] == [
        0.1,
        "tri_stage",
        0.25,
        0.1,
    ]
    assert (config["model"]["layers"], config["model"]["tie_embeddings"]) == (3, False)
    assert "Did you mean" in refused(
        *pretrain("--config_path", config_file("a.json", hiden_size=3))
    )
    assert "mask: 'casual'" in refused(*pretrain("--mask", "casual"))
    assert (
        "--instances_buffer_size has no effect"
        in command(*pretrain("--instances_buffer_size", 9, "--dry_run")).err
    )


def test_launch_and_deepspeed_flags_become_parallel_settings():
    preprocess()
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    given = {
        "fp16": {"enabled": True},
        "zero_optimization": zero,
        "gradient_clipping": 2,
        "gradient_accumulation_steps": 2,
    }
    Path("ds.json").write_text(json.dumps(given))
    flags = ["--deepspeed", "--deepspeed_config", "ds.json", "--deepspeed_checkpoint_activations"]
    config = config_of(*flags, "--world_size", 8, "--tensor_model_parallel_size", 2)
    assert config["parallel"] == {"shard": True, "offload": True, "processes": 8, "tensor": 2}
    assert (
        config["train"].items()
        >= {"precision": "fp16", "batch_size": 16, "activation_checkpointing": True}.items()
    )
    assert config["optim"]["clip"] == 2 and config["optim"]["spike_threshold"] is None
    assert succeed(*pretrain(*flags))["step"] == 2
    for more in (
        ["--virtual_pipeline_model_parallel_size", 2], ["--distribute_checkpointed_activations"],
        ["--deepspeed_checkpoint_layers_num", 2], ["--gpu_ranks", 1, 2, "--world_size", 4],
        ["--resume_from_checkpoint", "."], ["--use_lora"], ["--target", "lm"], ["--crf_target"],
    ):  # fmt: skip
        assert more[0] in refused(*pretrain(*flags, *more))
    Path("ds.json").write_text(json.dumps(given | {"sparse_attention": {"mode": "fixed"}}))
    assert "sparse_attention.mode cannot be honoured" in refused(*pretrain(*flags))


@pytest.mark.thorough
def test_two_machines_train_as_two_processes_do():
    preprocess()
    one = succeed(
        *pretrain("--world_size", 2, "--output_model_path", "one.bin", "--gpu_ranks", 0, 1)
    )
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    machines = [
        spawn(*pretrain("--world_size", 2, "--gpu_ranks", n, "--master_ip", address, "--json"))
        for n in range(2)
    ]
    outputs = [machine.communicate(timeout=200) for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    both = json.loads(outputs[0][0])
    assert both["ranks"] == 2 and Path("m.bin-4/config.json").is_file() and not outputs[1][0]
    assert [x["loss"] for x in step_lines(Path(both["config"]["out"]))] == pytest.approx(
        losses(Path(one["config"]["out"]))
    )


def test_a_dataset_is_self_contained_and_records_its_preprocessing(empty_cache):
    preprocess()
    tencent_corpus("mlm").unlink()
    shutil.rmtree(empty_cache)
    assert succeed(*pretrain())["step"] == 4
    assert zipfile.ZipFile("dataset.pt").namelist() == ["dataset.json", "corpus"]
    assert "made for mlm" in refused(*pretrain("--data_processor", "lm"))
    assert "another tokenizer" in refused(*pretrain("--do_lower_case", "false"))
    Path("dataset.pt").write_bytes(Path("dataset.pt").read_bytes()[:-40])
    assert "damaged" in refused(*pretrain())


class Exploit:
    """Makes a folder when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("second", "fragment"),
    [
        (pickle.dumps(Exploit()), "holds objects"),
        (pickle.dumps((([None, 110], 0), [2])), "None for a token"),
        (pickle.dumps((([101, 999], 0), [2])), "the id 999"),
        (pickle.dumps((([101, 110], 0), 1, [2])), "no example of mlm"),
        (pickle.dumps((([101, 110], 0), [2]))[:-6], "cut short"),
    ],
)
def test_a_bad_example_is_named_and_nothing_runs(second, fragment):
    word_list()
    Path("dataset.pt").write_bytes(pickle.dumps((([101, 110, 102], 5), [3])) + second)
    message = refused(*pretrain("--data_processor", "mlm"))
    assert "example 2" in message and fragment in message and not Path("ran").exists()


def test_an_imported_dataset_serves_the_native_command(reference):
    folder = reference / "datasets/bert"
    result = succeed(
        "tencentpretrain",
        "import",
        folder / "dataset.pt",
        "a.jsonl",
        "--vocab_path",
        folder / "vocab.txt",
    )
    assert result["seq_length"] == 24
    argv = [
        "data.train=a.jsonl",
        "data.format=examples",
        f"tokenizer.path={folder / 'vocab.txt'}",
        "data.shuffle=false",
    ]
    first = succeed("preview", *argv, "objective=bert")["examples"][0]
    (ids, _), masks, label, _ = json.loads((folder / "examples.json").read_text())[0]
    assert (first["inputs"], first["class"]) == (ids, label)
    assert [[n, x] for n, x in enumerate(first["labels"]) if x >= 0] == masks
    assert "needs the field decoder_inputs" in refused("preview", *argv, "objective=mt")
    assert "data.seq_len=24" in refused("preview", *argv, "objective=bert", "data.seq_len=8")


def test_an_output_never_destroys_files_that_have_no_other_copy():
    preprocess()
    succeed(*pretrain("--output_model_path", "m.bin/"))
    succeed(*pretrain("--seed", 1))
    assert not list(Path().glob("*.old-*")) and len(list(Path("m.bin.runs").iterdir())) == 2
    Path("m.bin-4/notes.txt").write_text("mine")
    succeed(*pretrain("--seed", 2))
    assert Path("m.bin-4.old-1/notes.txt").read_text() == "mine"
    Path("link").symlink_to("m.bin-4.old-1")
    succeed(
        "tencentpretrain",
        "average_models",
        "--model_list_path",
        "link",
        "m.bin",
        "--output_model_path",
        "link",
    )
    assert Path("link.old-1/notes.txt").is_file() and Path("link/config.json").is_file()
    assert "--output_model_path" in refused(*pretrain("--output_model_path", "."))
    assert "attention_scale" in refused(
        *pretrain("--pretrained_model_path", "m.bin", "--remove_attention_scale")
    )
    line = pretrain("--dry_run")
    assert succeed(line[0], "--num_gpus=2", *line[1:])["config"]["parallel"]["processes"] == 2
    assert "--hostfile" in refused(line[0], "--hostfile", "hosts", *line[1:])
