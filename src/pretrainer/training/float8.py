"""Applies `train.fp8`: checks the device, chooses the layers and converts them.

torchao is imported only to convert, so `pretrainer plan` works without it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from pretrainer.core.console import notice, warn
from pretrainer.core.errors import UserError, first_line
from pretrainer.models.base import ModelBase
from pretrainer.models.build import build_on_meta
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.linear import Linear
from pretrainer.parallel.device import autocast
from pretrainer.parallel.gradient_sync import FsdpSync
from pretrainer.training.config import TrainConfig
from pretrainer.training.planning.resolved_run import ResolvedRun

ALIGNMENT = 16  # float8 kernels need both sides of a weight to be multiples of this
# A matmul's time grows with the product of the weight's sides, and that of the casts with their
# sum. Below these ratios of the two, torchao's own filter expects no gain on an H100.
MIN_PRODUCT_TO_SUM = {"tensorwise": 1024, "rowwise": 1536}
MIN_CAPABILITY, MIN_ROCM_CAPABILITY = (8, 9), (9, 4)
NEEDS_NEWER_GPU = "Remove train.fp8, or use a GPU such as an H100, an L40S or an MI300."


def recipe_of(train: TrainConfig) -> Literal["tensorwise", "rowwise"]:
    return "rowwise" if train.fp8 == "rowwise" else "tensorwise"


def require_device(train: TrainConfig, device: torch.device, precision: str) -> None:
    """Raise unless torchao's float8 layers run on `device`, natively or, on a CPU, emulated."""
    if device.type == "mps":
        raise UserError("train.fp8: Apple's GPUs have no float8. Remove train.fp8.")
    if device.type == "cuda":
        needed = MIN_ROCM_CAPABILITY if torch.version.hip else MIN_CAPABILITY
        if torch.cuda.get_device_capability(device) < needed:
            name = torch.cuda.get_device_name(device)
            raise UserError(f"train.fp8: the {name} has no float8 matmuls. {NEEDS_NEWER_GPU}")
    try:
        layer = nn.Linear(64, 64, device=device)
        convert_layers([layer], train, device)
        with autocast(device, precision):
            outputs = layer(torch.ones(64, 64, device=device, requires_grad=True))
        outputs.sum().backward()
    except (ImportError, AttributeError, RuntimeError) as error:
        raise UserError(
            f"train.fp8: torchao's {recipe_of(train)} recipe fails with PyTorch "
            f"{torch.__version__} on this device ({first_line(error)}). Install releases of the "
            "two that match, or remove train.fp8."
        ) from None


def compiler_settings(train: TrainConfig) -> AbstractContextManager[Any]:
    """Return the context that a run compiles in.

    Unless Inductor rounds wherever eager code does, rowwise scaling can give NaN
    (pytorch/pytorch#150859).
    """
    if train.fp8 != "rowwise":
        return nullcontext()
    from torch._inductor import config

    return config.patch(emulate_precision_casts=True)


@dataclass(frozen=True)
class LayerChoice:
    """Which of the blocks' linear layers run in float8, over all pipeline stages."""

    names: list[str]
    unaligned: int  # the number that are left out because of `ALIGNMENT`
    small: int  # the number that are left out because they would not gain
    share: float  # of the weights in the blocks' matrices
    gains: bool  # false if even the chosen layers are too small to gain on a GPU


def _linear_layers(model: ModelBase, tp: int) -> Iterator[tuple[str, int, int]]:
    """Yield the name of each linear layer in the blocks, and the shape of a rank's share of it.

    A subclass may compute anything, so it is left out. So is the router of a mixture of experts,
    where rounding would change which experts a token goes to.
    """
    hf_routers = getattr(model.balancer, "routers", ())  # a native one is no linear layer
    routers = {x for router in hf_routers for x in router.module.modules()}
    for prefix, block in model.blocks().items():
        for name, layer in block.named_modules(prefix=prefix):
            if type(layer) not in (Linear, nn.Linear) or layer in routers:
                continue
            owner_name, _, key = name.rpartition(".")
            owner = model.get_submodule(owner_name)
            outputs, inputs = layer.weight.shape
            if key in getattr(owner, "column_parallel", ()):
                outputs //= tp
            elif key in getattr(owner, "row_parallel", ()):
                inputs //= tp
            yield name, outputs, inputs


def choose_layers(run: ResolvedRun) -> LayerChoice:
    """Choose the layers to convert, or raise if none can be.

    A GPU leaves out the layers that are too small to gain, unless that would leave none.
    """
    model = build_on_meta(run.arch)
    layers = list(_linear_layers(model, run.dims.tp))
    if not layers:
        raise UserError(
            "train.fp8: this model has no Transformer blocks with nn.Linear layers. "
            "Remove train.fp8."
        )
    aligned = {name: (n, k) for name, n, k in layers if n % ALIGNMENT == k % ALIGNMENT == 0}
    if not aligned:
        _, outputs, inputs = layers[0]
        fixes = f"make model.width and model.ffn_width multiples of {ALIGNMENT * run.dims.tp}"
        raise UserError(
            f"train.fp8: both sides of a weight must be multiples of {ALIGNMENT} on each rank, and "
            f"no layer's are: the first is {outputs} by {inputs}. Remove train.fp8, or {fixes}."
        )
    threshold = 0
    if run.hardware.device.type == "cuda":
        threshold = MIN_PRODUCT_TO_SUM[recipe_of(run.config.train)]
    large = [name for name, (n, k) in aligned.items() if n * k >= threshold * (n + k)]
    names = large or list(aligned)
    chosen = sum(model.get_parameter(f"{name}.weight").numel() for name in names)
    weights = [x for block in model.blocks().values() for x in block.parameters() if x.ndim > 1]
    return LayerChoice(
        names=names,
        unaligned=len(layers) - len(aligned),
        small=len(aligned) - len(names),
        share=chosen / sum(weight.numel() for weight in weights),
        gains=bool(large),
    )


def convert_layers(layers: list[Any], train: TrainConfig, device: torch.device) -> None:
    from pretrainer.nn.float8 import convert_to_float8

    convert_to_float8(layers, recipe_of(train), emulate=device.type != "cuda")


def convert_model(model: ModelBase, run: ResolvedRun) -> list[Any]:
    """Convert the chosen layers that `model` has, which may be one stage, and return them."""
    modules = dict(model.named_modules())
    layers = [modules[name] for name in choose_layers(run).names if name in modules]
    convert_layers(layers, run.config.train, run.hardware.device)
    return layers


def gathers_in_float8(run: ResolvedRun) -> bool:
    """Return whether FSDP all-gathers the converted weights in float8.

    Rowwise scales differ between the forward and the backward pass. Offloading copies a shard to
    the device first, without the extension. A `transformers` class may read a weight directly.
    """
    sharded = run.dims.dp_shard > 1 and not run.dims.offload
    return sharded and run.config.train.fp8 is True and not run.arch.hf_model


def apply_float8(parallel_model: ParallelModel, run: ResolvedRun) -> None:
    """Convert a rank's share of the model, which must not have run a forward pass yet."""
    layers = convert_model(parallel_model.model, run)
    if layers and gathers_in_float8(run):
        from pretrainer.nn.float8_all_gather import Float8AllGather

        sync = parallel_model.gradient_sync
        assert isinstance(sync, FsdpSync)
        # A validation may have left weights gathered, which were cast with the old scales.
        sync.before_step += [
            sync.reshard,
            Float8AllGather(layers, parallel_model.mesh).update_scales,
        ]


def print_float8(run: ResolvedRun) -> None:
    """Say which layers run in float8, and warn if that slows the run down."""
    choice = choose_layers(run)
    total = len(choice.names) + choice.unaligned + choice.small
    gathered = ", all-gathered in float8" if gathers_in_float8(run) else ""
    notice(
        f"  Float8: {len(choice.names):,} of the blocks' {total:,} linear layers "
        f"({choice.share:.0%} of their weights), {recipe_of(run.config.train)} scaling{gathered}."
    )
    reasons = {
        "Too small to gain": choice.small,
        f"With a side that is no multiple of {ALIGNMENT}": choice.unaligned,
    }
    for reason, count in reasons.items():
        if count:
            notice(f"  {reason}, and so in {run.hardware.precision}: {count:,}.")
    if run.hardware.device.type != "cuda":
        warn("A CPU only emulates float8, which rounds like a GPU but is slower than without it.")
    elif not choice.gains:
        warn("This model's layers are too small to gain from float8. Remove train.fp8 for speed.")
    elif not run.kernels.compile:
        warn("Uncompiled float8 is slower than bf16. Set train.compile=true or remove train.fp8.")
