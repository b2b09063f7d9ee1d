"""A script's settings: its defaults, then its JSON config, then what was typed."""

import os
from argparse import SUPPRESS
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_origin

from pretrainer.compat.tencentpretrain.flags import Flags
from pretrainer.core.argparser import Parser
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path

USUAL_CONFIG = "models/bert/base_config.json"
_BERT_BASE = {
    "emb_size": 768,
    "hidden_size": 768,
    "feedforward_size": 3072,
    "heads_num": 12,
    "layers_num": 12,
    "embedding": ["word", "pos", "seg"],
    "target": ["mlm", "sp"],
    "tie_weights": True,
}
_SCORES = "only real targets and answers are scored"
_ALWAYS_NEW = "masks and pairs are drawn anew for every batch"
_NO_BUFFER = "the data is mapped from the disk and shuffled as a whole"
_LAUNCHER = "the ranks come from the launcher's environment"
# Why these have nothing to change here.
NEEDLESS = {
    **dict.fromkeys(("dup_factor", "dynamic_masking"), _ALWAYS_NEW),
    **dict.fromkeys(("docs_buffer_size", "instances_buffer_size"), _NO_BUFFER),
    **dict.fromkeys(("prefix_lm_loss", "ignore_index"), _SCORES),
    **dict.fromkeys(("local_rank", "global_rank"), _LAUNCHER),
    "processes_num": "tokenizing uses every core",
    "workers_num": "one process counts",
    "backend": "GPUs use nccl, and CPUs gloo",
    "layer_number_scale": "it changes only how half precision rounds",
    "max_choices_num": "a question may have any number of choices",
    "vqgan_config_path": "a VQGAN's shape is read from its tensors",
    "conv_layers_num": "--conv_kernel_sizes sets the depth",
    "report_steps": "progress is shown by time, and metrics.jsonl has every step",
}


_IN_PLACES = {
    "seed": "nothing is drawn here",
    "batch_size": "batches are sized by their tokens, which changes no result",
    "tgt_seq_length": "what is written here is bounded by the model and by --seq_length",
}


class Settings:
    """Each flag is an attribute. A typed one that nothing has asked for is reported."""

    def __init__(
        self,
        typed: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        place: str = "",
    ) -> None:
        self.typed, self._config, self._defaults = (
            dict(typed),
            dict(config or {}),
            dict(defaults or {}),
        )
        self._place, self._asked = place, {"config_path"}
        Flags.parse(self.typed, "--")
        Flags.parse(self._config, f"{place}: ")
        self._flags = Flags.parse(self._defaults | self._config | self.typed)

    @classmethod
    def of(cls, args: object, names: Iterable[str]) -> "Settings":
        """Take these flags from a script's own `args`, where they are not at their defaults."""
        values = {}
        for name in names:
            value, field = getattr(args, name, None), Flags.model_fields[name]
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            if (
                isinstance(value, str | int | float | list | tuple | dict)
                and value != field.default
            ):
                listed = get_origin(field.annotation) is tuple and isinstance(value, str | int)
                values[name] = [value] if listed else value
        return cls(values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._asked.add(name)
        return getattr(self._flags, name)

    def given(self, name: str) -> bool:
        return name in self.typed or name in self._config

    def spelt(self, name: str) -> str:
        """Name a setting as the user gave it."""
        return (
            f"{name} in {self._place}"
            if name in self._config.keys() - self.typed.keys()
            else f"--{name}"
        )

    def needed(self, name: str) -> Any:
        if not (value := getattr(self, name)):
            raise UserError(f"--{name} is required here. Add it.")
        return value

    def refusal(self, name: str, reason: str) -> UserError:
        return UserError(f"{self.spelt(name)} cannot be honoured: {reason}")

    def overridden(self, values: Mapping[str, Any], place: str = "") -> "Settings":
        typed = {name: value for name, value in self.typed.items() if name not in values}
        other = Settings(typed, self._config | dict(values), self._defaults, place or self._place)
        other._asked = self._asked
        return other

    def untyped(self) -> "Settings":
        """Return the config and the defaults, with only those typed flags that they leave open."""
        flags = Flags.parse(self._defaults | self._config)
        kept = {x: value for x, value in self.typed.items() if getattr(flags, x) is None}
        return Settings(kept, self._config, self._defaults, self._place)

    def stream(self, number: int) -> "Settings":
        """Its keys beat the config's others, but not a typed flag that is not about the pair."""
        own, typed = (
            self.needed(name := f"stream_{number}"),
            self.typed.keys() - {"embedding", "encoder"},
        )
        return self.overridden(
            {x: value for x, value in own.items() if x not in typed},
            f"{self._place} ({name})".lstrip(),
        )

    def report_unused(self) -> None:
        for name in [name for name in self.typed if name not in self._asked]:
            reason = (NEEDLESS | _IN_PLACES).get(name, "nothing in this command depends on it")
            notice(f"Warning: --{name} has no effect: {reason}.")
            self._asked.add(name)


def _parser(script: str, names: Sequence[str], required: Sequence[str]) -> Parser:
    parser = Parser(
        prog=f"pretrainer tencentpretrain {script}",
        allow_abbrev=True,
        argument_default=SUPPRESS,
        epilog="docs/guides/tencentpretrain.md says what differs from TencentPretrain.",
    )
    for name in dict.fromkeys([*required, *names]):
        kind = Flags.model_fields[name].annotation
        options: dict[str, Any] = {"nargs": "+"} if get_origin(kind) is tuple else {}
        options = (
            {"nargs": "?", "const": True, "metavar": "true|false"} if kind is bool else options
        )
        parser.add_argument(f"--{name}", required=name in required, **options)
    return parser


def parse(
    script: str,
    words: Sequence[str],
    names: str,
    required: str,
    defaults: Mapping[str, Any],
    files: Sequence[str] = (),
) -> tuple[Settings, list[str]]:
    """`names` lists the flags that the script takes beside the `required` ones.

    Return the settings, and the values of the positional `files`.
    """
    parser = _parser(script, names.split(), required.split())
    for file in files:
        parser.add_argument(file)
    # Python's launcher spells it so.
    typed = vars(
        parser.parse_args([word.replace("--local-rank", "--local_rank") for word in words])
    )
    named = [typed.pop(file) for file in files]
    path = user_path(typed.get("config_path", USUAL_CONFIG))
    if "config_path" not in typed and not ("config_path" in names.split() and path.is_file()):
        return Settings(typed, {}, _BERT_BASE | dict(defaults)), named
    if not path.is_file():
        raise UserError(f"--config_path: {path} does not exist. Check the path.")
    return Settings(typed, read_json(path), defaults, str(path)), named
