"""`train.fp8`: which layers it converts, what it refuses, and whole runs in one process."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from pretrainer.core.errors import UserError
from pretrainer.diagnostics import compute
from pretrainer.diagnostics.results import Context, run_check
from pretrainer.models.build import build_initialized
from pretrainer.nn import block, linear
from pretrainer.nn import float8 as float8_layers
from pretrainer.nn.config import Kernels
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.training import float8
from pretrainer.training.calibrate import _build_proxy_model
from pretrainer.training.config import Config, TrainConfig
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolve import resolve_from_stats
from pretrainer.training.run_dir.directory import RunDir

from fitting import fit
from support import (
    command,
    continue_args,
    corpus_for,
    final_weights,
    losses,
    random_hf_model,
    refused,
    succeed,
    thorough,
    tiny,
    train,
    train_args,
)

FP8 = "train.fp8=true"
SMALL = ["model.layers=2", "model.width=32", "model.heads=2", "model.ffn_width=64"]
SIZES = ["tokenizer.vocab_size=320", "data.seq_len=32", "train.steps=2", "model.family=llama"]
WIDE = ["model.layers=2", "model.width=2048", "model.heads=16", "model.kv_heads=4"]
WIDE += ["model.ffn_width=8192"]


def resolved(*keys, gpu=None, ranks=1):
    config = load_config(None, [*SIZES, FP8, "train.device=cpu", *keys], data=False)
    hardware = cluster_hardware(config, Cluster(gpu=gpu), ranks)
    return resolve_from_stats(config, assume_data(config), hardware)


def short_names(run):
    return {name.split(".", 3)[3] for name in float8.choose_layers(run).names}


@pytest.fixture
def float8_weights(monkeypatch):
    """List the address of the weight in each float8 forward matmul."""
    addresses, multiply = [], float8_layers.matmul_with_hp_or_float8_args.apply

    def recording(inputs, weight, *configs):
        addresses.append(weight.data_ptr())
        return multiply(inputs, weight, *configs)

    monkeypatch.setattr(float8_layers.matmul_with_hp_or_float8_args, "apply", recording)
    return addresses


@pytest.mark.parametrize("matmul", ["torch", "onednn", "native"])
def test_every_matrix_in_the_blocks_trains_in_float8_and_no_other(matmul, float8_weights):
    if not linear.matmul_backend_available(matmul):
        pytest.skip("this machine lacks that matmul backend")
    run = resolved(*SMALL)
    model = build_initialized(run.arch, seed=0)
    model.set_kernels(Kernels(matmul=matmul))
    batch = {"inputs": torch.arange(3 * 31).view(3, 31)}  # enough rows for `project` to fuse
    before = model.eval()(batch, returns="logits")["lm"]
    float8.convert_model(model, run)
    torch.testing.assert_close(model(batch, returns="logits")["lm"], before)
    assert not float8_weights

    model.train()(batch, returns="logits")
    matrices = [x for name, x in model.weights().items() if ".blocks." in name and x.ndim == 2]
    assert len(matrices) == 14
    assert sorted(float8_weights) == sorted(x.data_ptr() for x in matrices)


def test_a_gpu_converts_only_the_layers_that_gain_and_compiles(capsys):
    run = resolved(*WIDE, gpu="h100")
    mlp = {"ffn.gate", "ffn.up", "ffn.output"}
    assert short_names(run) == mlp | {"attention.query", "attention.output"}
    assert short_names(resolved(*WIDE, "train.fp8=rowwise", gpu="h100")) == mlp
    assert short_names(resolved(*WIDE, "parallel.tensor=2", gpu="h100", ranks=2)) == mlp
    assert run.kernels.compile
    assert not resolved(*WIDE, "train.fp8=false", gpu="h100").kernels.compile
    float8.print_float8(run)
    banner = capsys.readouterr().err
    assert "10 of the blocks' 14 linear layers (97% of their weights)" in banner
    assert "Too small to gain, and so in bf16: 4." in banner and "Warning" not in banner


@pytest.mark.parametrize(
    ("keys", "warning"), [(SMALL, "too small to gain"), ([*WIDE, "train.compile=false"], "Uncomp")]
)
def test_a_run_that_float8_slows_down_says_so(keys, warning, capsys):
    float8.print_float8(resolved(*keys, gpu="h100"))
    assert warning in capsys.readouterr().err.partition("Warning: ")[2]


def test_a_layer_whose_shard_is_unaligned_is_left_out_in_the_trial_too():
    keys = [*SMALL, "model.ffn_width=48"]
    assert len(short_names(resolved(*keys))) == 7
    run = resolved(*keys, "parallel.tensor=2", ranks=2)
    assert short_names(run) == {f"attention.{x}" for x in ("query", "key", "value", "output")}
    proxy = _build_proxy_model(run)
    names = [name for name, x in proxy.named_modules() if isinstance(x, float8_layers.Float8Layer)]
    assert names == float8.choose_layers(run).names


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([*SMALL, "model.width=40"], "the first is 40 by 40"),
        (["model.family=auto", "model.encoder=lstm", *SMALL[:2]], "no Transformer blocks"),
        ([*SMALL, "--gpu", "a100"], "the A100 has no float8"),
    ],
)
def test_what_cannot_use_float8_is_refused(keys, message):
    error = refused("plan", *SIZES, FP8, *keys)
    assert error.startswith("train.fp8: ") and message in error and "Remove train.fp8" in error


def test_the_plan_counts_the_layers():
    assert "float8 in 10 layers" in command("plan", *SIZES, FP8, *WIDE, "--gpu", "h100").out


def test_a_gpu_without_float8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A10")
    for device, message in (("cuda", "the A10 has no float8"), ("mps", "Apple's GPUs have no")):
        with pytest.raises(UserError, match=message):
            float8.require_device(TrainConfig(fp8=True), torch.device(device), "bf16")


@pytest.mark.parametrize("recipe", ["true", "rowwise"])
def test_the_doctor_tells_right_float8_matmuls_from_wrong_ones(recipe, monkeypatch):
    config = load_config(None, [f"train.fp8={recipe}", "train.precision=fp32"], data=False)
    context = Context(config, torch.device("cpu"), SINGLE_PROCESS)
    monkeypatch.setattr(compute, "measure", compute.profile)
    finding = run_check(compute.PRECISION, context)
    assert not finding.fix and "float8, emulated" in finding.detail
    function = float8_layers.matmul_with_hp_or_float8_args
    multiply = function.apply
    monkeypatch.setattr(function, "apply", lambda *args: 1.3 * multiply(*args))
    assert "float8 is wrong" in run_check(compute.PRECISION, context).detail


@pytest.mark.integration
@pytest.mark.parametrize(
    "keys",
    [
        "train.fp8=true train.precision=bf16",
        *thorough(
            "train.fp8=rowwise train.activation_checkpointing=true optim.name=adamw",
            "train.fp8=true train.precision=fp16",
        ),
    ],
)
def test_a_resume_is_exact(keys, corpus):
    args = ["train.steps=6", "model.dropout=0.1", *keys.split()]
    straight = fit(corpus, "straight", *args)
    fit(corpus, "resumed", *args, "train.stop_at=3")
    resumed = fit(corpus, "resumed", *args)
    assert resumed.first_step == 4
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)


@pytest.mark.integration
def test_a_resume_may_switch_float8_on_and_off(corpus, float8_weights):
    for number, recipe in enumerate(["false", "true", "rowwise", "false"]):
        float8_weights.clear()
        keys = ["train.steps=9", f"train.stop_at={2 * number + 2}", f"train.fp8={recipe}"]
        assert fit(corpus, "run", *keys).first_step == 2 * number + 1
        assert bool(float8_weights) == (recipe != "false")

    manifest = RunDir("run").latest().manifest
    for fp8, compiled in ((False, False), (True, "auto")):  # a switch decides `auto` again
        config = Config.parse(manifest.requested)
        config = config.replace(train=config.train.replace(fp8=fp8))
        assert manifest.resumed_config(config, same_device=True).train.compile == compiled


def stored_tensors(run):
    """Return the shape and dtype of each tensor in a run's checkpoints and its exported model."""
    return {
        (path.relative_to(run), name): (tensor.shape, tensor.dtype)
        for path in run.rglob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_curve_stays_close_to_that_of_bf16_and_the_files_keep_their_form(optimizer, corpus):
    args = ["train.steps=100", "train.batch_size=8", "model.width=64", "train.precision=bf16"]
    args += [f"optim.name={optimizer}", "optim.lr=3e-3"]
    train(corpus, "false", *args)
    baseline = torch.tensor(losses(Path("false")))
    assert baseline[-10:].mean() < baseline[0] / 2
    for recipe in ("true", "rowwise"):
        train(corpus, recipe, *args, f"train.fp8={recipe}")
        gaps = torch.tensor(losses(Path(recipe))) - baseline
        assert 0 < gaps.abs().max() < 0.03 and gaps[-20:].mean().abs() < 0.005
        assert stored_tensors(Path(recipe)) == stored_tensors(Path("false"))
        configs = [Path(x, "model/config.json").read_text() for x in (recipe, "false")]
        assert json.loads(configs[0]) == json.loads(configs[1])


@pytest.mark.thorough
@pytest.mark.parametrize("objective", ["mlm", "mt", "vit"])
def test_batches_of_any_shape_train(objective, float8_weights):
    """Their tokens are unpadded, or only some of them pass through the last block."""
    args = [f"objective={objective}", "train.steps=4", "train.batch_size=3", "optim.lr=1e-3"]
    args += ["image.size=16", "image.patch_size=8"] if objective == "vit" else []
    keys = [key for key in tiny(*args) if objective != "vit" or not key.startswith(("tok", "data"))]
    for out in ("false", "true"):
        data = f"data.train={corpus_for(objective)}"
        succeed("train", data, f"out={out}", *keys, f"train.fp8={out}")
    assert float8_weights
    assert losses(Path("true")) == pytest.approx(losses(Path("false")), abs=0.03)


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_lora_trains_on_a_float8_base(family, ranks, corpus, tokenizer):
    random_hf_model(family, "base", tokenizer, head_dim=16)
    args = ["train.steps=8", "model.lora=4", "optim.lr=1e-2"]
    succeed(*continue_args("base", corpus, "plain", *args))
    args += [FP8, f"parallel.processes={ranks}", f"parallel.shard={ranks > 1}"]
    result = command(*continue_args("base", corpus, "run", *args))
    assert result.status == 0, result.err
    assert ranks > 1 or "Float8: 14 of the blocks' 14" in result.err
    assert losses(Path("run")) != losses(Path("plain"))
    assert losses(Path("run")) == pytest.approx(losses(Path("plain")), abs=0.05)
    name = "model.layers.0.mlp.up_proj.weight"
    base = load_file("base/model.safetensors")[name]
    changes = [(final_weights(Path(run))[name] - base).flatten() for run in ("run", "plain")]
    assert torch.cosine_similarity(*changes, dim=0) > 0.8


@pytest.mark.thorough
def test_the_router_of_a_mixture_of_experts_is_not_converted():
    keys = ["model.family=jamba", "model.config.num_experts=16", "model.kv_heads=2"]
    names = float8.choose_layers(resolved(*SMALL, *keys)).names
    assert names and not [name for name in names if "router" in name]


@pytest.mark.thorough
@pytest.mark.parametrize("recipe", ["true", "rowwise"])
def test_compiled_blocks_share_one_graph_and_follow_eager_ones(recipe, corpus, monkeypatch):
    args = ["train.steps=4", f"train.fp8={recipe}", "model.family=llama", "model.ffn_width=64"]
    train(corpus, "eager", *args)
    graphs, compile_ = [], torch.compile

    def record(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)
    monkeypatch.setattr(torch, "compile", partial(compile_, backend=backend))
    block._compiled_block.cache_clear()
    try:
        result = command(*train_args(corpus, "compiled", *args, "train.compile=true"))
    finally:
        block._compiled_block.cache_clear()
    assert result.status == 0 and "Compilation failed" not in result.err
    assert len([code for code in graphs if "float8" in code]) == 2  # forward and backward
    assert losses(Path("compiled")) == pytest.approx(losses(Path("eager")), abs=0.01)
