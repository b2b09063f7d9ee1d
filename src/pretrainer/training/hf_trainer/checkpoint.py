"""Reads a checkpoint of the `transformers` Trainer, pickled or as `convert` wrote it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion import hf_trainer
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json
from pretrainer.model_io.pickled import Unpickled, untag
from pretrainer.model_io.weight_reader import FolderWeights

if TYPE_CHECKING:
    from torch import Tensor


def is_trainer_run(folder: Path) -> bool:
    return (folder / hf_trainer.STATE).is_file()


class Moments(Mapping[str, "Tensor"]):
    """One of Adam's moments, such as `exp_avg`, for each weight by name."""

    def __init__(self, run: "TrainerRun", key: str) -> None:
        self._run, self._key = run, key

    def __getitem__(self, name: str) -> "Tensor":
        import torch

        if (state := self._run.states[name]) is None:  # it never had a gradient
            return torch.zeros(self._run.shapes[name])
        return self._run.optimizer.tensor(state[self._key]["$tensor"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._run.states)

    def __len__(self) -> int:
        return len(self._run.states)


class TrainerRun:
    """A `checkpoint-N` folder of the `transformers` Trainer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.state = read_json(folder / hf_trainer.STATE)
        if not isinstance(self.state.get("global_step"), int):
            raise UserError(f"{folder / hf_trainer.STATE} has no global_step. Restore the file.")
        self.step: int = self.state["global_step"]
        arguments = untag(Unpickled(folder / "training_args.bin").value)
        self.arguments: dict[str, Any] = arguments if isinstance(arguments, dict) else {}
        self.scheduler = untag(Unpickled(folder / hf_trainer.SCHEDULER).value) or {}
        self.optimizer = Unpickled(folder / hf_trainer.OPTIMIZER)

    @property
    def ranks(self) -> int:
        """The number of processes that the run had, each of which saved its random state."""
        return max(1, len({path.stem for path in self.folder.glob("rng_state_*")}))

    @cached_property
    def weights(self) -> FolderWeights:
        return FolderWeights(self.folder, str(self.folder))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that the optimizer has, by name."""
        stored = self.weights.shapes
        if any(name not in stored for _, names in self.groups for name in names):
            return self._parameter_order()
        return stored

    def _parameter_order(self) -> dict[str, Any]:
        """Return the weights' shapes in the order of the installed `transformers` class.

        Safetensors files keep no order. The caller checks every shape against the optimizer's.
        """
        from pretrainer.models.build import build_on_meta
        from pretrainer.models.hf_wrapper.config import describe_hf_model, stored_kind
        from pretrainer.models.hf_wrapper.model import INNER_PREFIX

        config = read_json(self.folder / "config.json")
        model = build_on_meta(describe_hf_model(config, stored_kind(config)))
        shapes = {
            name.removeprefix(INNER_PREFIX): tuple(x.shape)
            for name, x in model.named_parameters()
            if x.requires_grad
        }
        if model.balancer:  # the optimizer has a mixture's experts fused, and the files have not
            return shapes
        return {name: self.weights.shapes[name] for name in shapes if name in self.weights.shapes}

    @cached_property
    def groups(self) -> list[tuple[dict[str, Any], list[str]]]:
        """The optimizer's parameter groups, each with its weights' names. Empty if unknown."""
        if self.optimizer.value is None:
            return []
        names = self.optimizer.extras.get("parameters")
        if names is None:
            order = self.weights.pickled_order() or self._parameter_order()
            names = hf_trainer.parameter_names(self.optimizer.value, order)
        if not names:
            return []
        return list(zip(untag(self.optimizer.value["param_groups"]), names, strict=True))

    @cached_property
    def states(self) -> dict[str, Any]:
        """Each weight's optimizer state, by name. It is empty unless the optimizer is Adam."""
        by_index = untag(self.optimizer.value["state"]) if self.groups else {}
        states = {}
        for group, names in self.groups:
            for name, index in zip(names, group["params"], strict=True):
                states[name] = by_index.get(index) or None
        is_adam = all(
            x is None or x.keys() == {"step", "exp_avg", "exp_avg_sq"} for x in states.values()
        )
        return states if is_adam else {}

    @property
    def optimizer_steps(self) -> float:
        """The optimizer's own step count, which overflows under fp16 leave below `step`."""
        count = next(filter(None, self.states.values()))["step"]
        return self.optimizer.tensor(count["$tensor"]).item() if isinstance(count, dict) else count
