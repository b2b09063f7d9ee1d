"""Reading a checkpoint of the `transformers` Trainer, pickled or as `convert` wrote it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pretrainer.conversion import hf_trainer
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json
from pretrainer.model_io.pickled import Unpickled, plain
from pretrainer.model_io.weight_reader import FolderWeights

if TYPE_CHECKING:
    from torch import Tensor


def is_trainer_run(folder: Path) -> bool:
    return (folder / hf_trainer.STATE).is_file()


class Moments(Mapping[str, "Tensor"]):
    """One of Adam's slots, by the name of its weight."""

    def __init__(self, run: "TrainerRun", slot: str) -> None:
        self._run, self._slot = run, slot

    def __getitem__(self, name: str) -> "Tensor":
        import torch

        if (state := self._run.states[name]) is None:  # it never had a gradient
            return torch.zeros(self._run.weights.shapes[name])
        return self._run.optimizer.tensor(state[self._slot]["$tensor"])

    def __iter__(self) -> Iterator[str]:
        return iter(self._run.states)

    def __len__(self) -> int:
        return len(self._run.states)


class TrainerRun:
    def __init__(self, folder: Path) -> None:
        self.folder, self.state = folder, read_json(folder / hf_trainer.STATE)
        if not isinstance(self.state.get("global_step"), int):
            raise UserError(f"{folder / hf_trainer.STATE} has no global_step. Restore the file.")
        self.step: int = self.state["global_step"]
        arguments = plain(Unpickled(folder / "training_args.bin").value)
        self.arguments: dict[str, Any] = arguments if isinstance(arguments, dict) else {}
        self.scheduler = plain(Unpickled(folder / hf_trainer.SCHEDULER).value) or {}
        self.optimizer = Unpickled(folder / hf_trainer.OPTIMIZER)

    @property
    def ranks(self) -> int:
        """Each of its processes saved a random state."""
        return max(1, len({path.stem for path in self.folder.glob("rng_state_*")}))

    @cached_property
    def weights(self) -> FolderWeights:
        return FolderWeights(self.folder, str(self.folder))

    def _todays_order(self) -> dict[str, Any]:
        """Safetensors keep no order, so take that of the class. Every shape is checked after."""
        from pretrainer.models.build import build_on_meta
        from pretrainer.models.hf_wrapper.config import describe, stored_kind
        from pretrainer.models.hf_wrapper.model import INNER

        config = read_json(self.folder / "config.json")
        model = build_on_meta(describe(config, stored_kind(config)))
        names = (
            name.removeprefix(INNER) for name, x in model.named_parameters() if x.requires_grad
        )
        return {name: self.weights.shapes[name] for name in names if name in self.weights.shapes}

    @cached_property
    def groups(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Each group of the optimizer with the names of its weights, if those can be known."""
        if self.optimizer.value is None:
            return []
        names = self.optimizer.extras.get("parameters")
        if names is None:
            order = self.weights.pickled_order() or self._todays_order()
            names = hf_trainer.parameter_names(self.optimizer.value, order)
        return (
            list(zip(plain(self.optimizer.value["param_groups"]), names, strict=True))
            if names
            else []
        )

    @cached_property
    def states(self) -> dict[str, Any]:
        slots = plain(self.optimizer.value["state"]) if self.groups else {}
        pairs = (
            x for group, names in self.groups for x in zip(names, group["params"], strict=True)
        )
        states = {name: slots.get(slot) or None for name, slot in pairs}
        adam = all(
            x is None or x.keys() == {"step", "exp_avg", "exp_avg_sq"} for x in states.values()
        )
        return states if adam else {}

    @property
    def updates(self) -> float:
        """Those that the optimizer has taken, which an overflow under fp16 leaves behind `step`."""
        count = next(filter(None, self.states.values()))["step"]
        return self.optimizer.tensor(count["$tensor"]).item() if isinstance(count, dict) else count
