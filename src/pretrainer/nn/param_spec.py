"""How a module declares the optimizer group and the initialisation of its parameters."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

BIAS_TABLE_LR_SCALE = 20.0  # for parameters that are added to scores, which are of the order of 1


@dataclass(frozen=True)
class ParamSpec:
    """Says how one parameter is optimized and initialised. `models.init` turns it into numbers.

    A module declares these in a dict `param_specs`, keyed by the parameter's name relative to that
    module, such as `"output.weight"`. A parent declares for its linear layers, so the declaration
    survives when such a layer is swapped for another class.
    """

    # Muon takes only `hidden`. By default, weight decay applies to `hidden` and `head`.
    group: Literal["hidden", "embedding", "head", "vector"]
    lr_scale: float | None = None  # replaces the group's multiple of the learning rate
    scale: float = 1.0  # multiplies both the learning rate and a fan-in initialisation
    is_output: bool = False  # it ends a residual branch or a classifier, so it may start small
    is_score_bias: bool = False  # it starts at the usual standard deviation under every `init`
    constant: float | None = None  # its initial value, if that is not random
    seeded_as: str | None = None  # the sibling layer whose random numbers it may start from
    matrices: int = 1  # it is this many matrices below each other, which Muon treats apart


def find_param_spec(model: nn.Module, name: str, weight: Tensor) -> ParamSpec:
    """Return the outermost declaration of the parameter `name`, or else the default for it."""
    module, path = model, name.split(".")
    for depth in range(len(path)):
        if depth:
            module = module.get_submodule(path[depth - 1])
        if spec := getattr(module, "param_specs", {}).get(".".join(path[depth:])):
            return spec
    if weight.ndim < 2:
        return ParamSpec("vector", constant=0.0 if "bias" in path[-1] else 1.0)
    if isinstance(module, nn.Embedding) and path[-1] == "weight":
        return ParamSpec("embedding")
    return ParamSpec("hidden" if weight.ndim == 2 else "head")  # Muon takes only matrices
