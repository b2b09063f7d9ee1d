"""`train.fp8` with a GPU's float8 kernels, against their emulation and against bf16."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from pretrainer.training.trainer import Trainer

from gpu_support import BF16_TOLERANCE, DEVICE, ON_DEVICE, SMALL_RUN, eager_and_compiled, needs_gpu
from support import assert_same_run, command, losses, train, train_args

HAS_FLOAT8 = DEVICE == "cpu" or (DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9))
pytestmark = [
    *needs_gpu,
    pytest.mark.skipif(not HAS_FLOAT8, reason="needs compute capability 8.9"),
    pytest.mark.skipif(not find_spec("torchao"), reason="needs the fp8 extra"),
]
RUN = [*SMALL_RUN, ON_DEVICE, "train.precision=bf16", "train.deterministic=true"]
RUN += ["train.batch_size=8", "model.family=llama", "model.ffn_width=128", "validation.every=5"]
each_recipe = pytest.mark.parametrize("recipe", ["true", "rowwise"])


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("rows", [256, 37])
@eager_and_compiled
def test_the_kernels_match_their_emulation(recipe, rows, compiled):
    from pretrainer.nn.float8 import convert_to_float8

    torch.manual_seed(0)
    emulated = torch.nn.Linear(256, 512, device=DEVICE)
    native = copy.deepcopy(emulated)
    convert_to_float8([emulated], recipe, emulate=True)
    convert_to_float8([native], recipe, emulate=DEVICE == "cpu")
    inputs = torch.randn(rows, 256, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(rows, 512, device=DEVICE, dtype=torch.bfloat16)

    def results(layer):
        outputs = layer(inputs)
        return outputs, *torch.autograd.grad(outputs, (inputs, layer.weight), grad)

    actual = results(torch.compile(native) if compiled else native)
    for values, expected in zip(actual, results(emulated), strict=True):
        assert (values - expected).norm() < 0.01 * expected.norm()  # float8 itself costs 0.04


@each_recipe
@eager_and_compiled
def test_a_run_follows_bf16_and_resumes_exactly(recipe, compiled, corpus):
    args = [*RUN, f"train.compile={compiled}"]
    train(corpus, "bf16", *args)
    args.append(f"train.fp8={recipe}")
    result = command(*train_args(corpus, "straight", *args))
    assert result.status == 0 and "Compilation failed" not in result.err
    assert losses(Path("straight")) != losses(Path("bf16"))
    assert losses(Path("straight")) == pytest.approx(losses(Path("bf16")), abs=BF16_TOLERANCE)
    train(corpus, "resumed", *args, "train.stop_at=5")
    train(corpus, "resumed", *args)
    assert_same_run(Path("resumed"), Path("straight"))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
@each_recipe
def test_a_step_does_not_wait_for_the_gpu(recipe, corpus, monkeypatch):
    train_step = Trainer.train_step

    def checked_train_step(trainer, step_input, *args, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if step_input.step > 2 else "default")
        try:
            return train_step(trainer, step_input, *args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "train_step", checked_train_step)
    train(corpus, "run", *RUN, f"train.fp8={recipe}")
    assert len(losses(Path("run"))) == 12


@pytest.mark.parametrize(
    ("count", "layout"),
    [(1, "offload=true"), (2, "shard=true"), (2, "tensor=2"), (4, "tensor=2 shard=true")],
)
@each_recipe
def test_a_compiled_layout_follows_one_gpu(count, layout, recipe, corpus):
    if DEVICE == "cuda" and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    args = [*RUN, f"train.fp8={recipe}"]
    train(corpus, "alone", *args)
    keys = [f"parallel.{key}" for key in (f"processes={count}", *layout.split())]
    train(corpus, "run", *args, *keys)
    assert losses(Path("run")) == pytest.approx(losses(Path("alone")), abs=BF16_TOLERANCE)


@each_recipe
def test_the_doctor_checks_float8(recipe):
    # Other tests may be filling the GPU, which fails another of the doctor's checks.
    result = command("doctor", ON_DEVICE, f"train.fp8={recipe}", "train.compile=false", "--json")
    (check,) = (x for x in json.loads(result.out)["checks"] if x["name"] == "precision")
    assert check["ok"]
    assert "so are those in float8" in check["detail"]
