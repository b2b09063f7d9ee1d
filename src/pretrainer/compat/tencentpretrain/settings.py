"""Parses a script's settings. Command-line flags override the JSON config, then the defaults."""

import os
from argparse import SUPPRESS
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_origin

from pretrainer.compat.tencentpretrain.flags import Flags
from pretrainer.core.argparser import Parser
from pretrainer.core.console import warn
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path

Keys = dict[str, Any]  # Pretrainer config keys, architecture fields, or a command's result
DEFAULT_CONFIG = "models/bert/base_config.json"
# The model of a script that has no JSON config.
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
_REAL_TARGETS = "only real targets and answers count in the loss"
_DYNAMIC = "masks and pairs are drawn anew for every batch"
_NO_BUFFER = "the data is memory-mapped and shuffled as a whole"
_LAUNCHER = "the ranks come from the launcher's environment"
# Flags that Pretrainer does not need, each with the reason that the warning gives.
IGNORED_FLAGS = {
    **dict.fromkeys(("dup_factor", "dynamic_masking"), _DYNAMIC),
    **dict.fromkeys(("docs_buffer_size", "instances_buffer_size"), _NO_BUFFER),
    **dict.fromkeys(("prefix_lm_loss", "ignore_index"), _REAL_TARGETS),
    **dict.fromkeys(("local_rank", "global_rank"), _LAUNCHER),
    "processes_num": "tokenizing uses every core",
    "workers_num": "one process counts the words",
    "backend": "GPUs use nccl, and CPUs gloo",
    "layer_number_scale": "it changes only how half precision rounds",
    "max_choices_num": "a question may have any number of choices",
    "vqgan_config_path": "a VQGAN's architecture is read from its tensors",
    "conv_layers_num": "--conv_kernel_sizes sets the depth",
    "report_steps": "progress is shown by time, and metrics.jsonl has every step",
}
# Flags that only some scripts ignore.
_SOMETIMES_IGNORED = {
    "seed": "this script draws no random numbers",
    "batch_size": "batches are sized by their tokens, which changes no result",
    "tgt_seq_length": "the output's length is limited by the model and by --seq_length",
}


class Settings:
    """A script's settings, with each flag as an attribute.

    Reading an attribute marks the flag as used, so that `warn_unused` can report the others.
    """

    def __init__(
        self,
        cli_flags: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        defaults: Mapping[str, Any] | None = None,
        config_name: str = "",
    ) -> None:
        self.cli_flags = dict(cli_flags)
        self._config = dict(config or {})
        self._defaults = dict(defaults or {})
        self._config_name = config_name
        self._used = {"config_path"}
        # Each source is first validated alone, so that an error names the right one.
        Flags.parse(self.cli_flags, "--")
        Flags.parse(self._config, f"{config_name}: ")
        self._flags = Flags.parse(self._defaults | self._config | self.cli_flags)

    @classmethod
    def from_args(cls, args: object, names: Iterable[str]) -> "Settings":
        """Read the flags `names` from a user's argparse namespace, skipping default values."""
        values = {}
        for name in names:
            value = getattr(args, name, None)
            field = Flags.model_fields[name]
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            is_plain = isinstance(value, str | int | float | list | tuple | dict)
            if is_plain and value != field.default:
                needs_list = get_origin(field.annotation) is tuple and isinstance(value, str | int)
                values[name] = [value] if needs_list else value
        return cls(values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._used.add(name)
        return getattr(self._flags, name)

    def is_set(self, name: str) -> bool:
        """Return whether the command line or the JSON config gives this setting."""
        return name in self.cli_flags or name in self._config

    def describe(self, name: str) -> str:
        """Return how a message names a setting: as `--flag`, or as a key in the JSON config."""
        if name in self._config and name not in self.cli_flags:
            return f"{name} in {self._config_name}"
        return f"--{name}"

    def require(self, name: str) -> Any:
        """Return a setting's value, or raise `UserError` if it is empty."""
        if not (value := getattr(self, name)):
            raise UserError(f"--{name} is required here. Add it.")
        return value

    def unsupported(self, name: str, reason: str) -> UserError:
        """Return the error to raise for a setting that Pretrainer cannot apply."""
        return UserError(f"{self.describe(name)} cannot be honoured: {reason}")

    def with_overrides(self, values: Mapping[str, Any], config_name: str = "") -> "Settings":
        """Return a copy in which `values` override everything. It shares the set of used flags."""
        cli_flags = {name: value for name, value in self.cli_flags.items() if name not in values}
        config = self._config | dict(values)
        copy = Settings(cli_flags, config, self._defaults, config_name or self._config_name)
        copy._used = self._used
        return copy

    def without_cli_flags(self) -> "Settings":
        """Return a copy that keeps a command-line flag only if it would otherwise be None."""
        flags = Flags.parse(self._defaults | self._config)
        kept = {key: value for key, value in self.cli_flags.items() if getattr(flags, key) is None}
        return Settings(kept, self._config, self._defaults, self._config_name)

    def stream(self, index: int) -> "Settings":
        """Return the settings of one stream of a dual encoder.

        The keys under `stream_N` override the rest of the JSON config. Command-line flags override
        both, except `--embedding` and `--encoder`, which describe the pair of streams.
        """
        name = f"stream_{index}"
        overriding = self.cli_flags.keys() - {"embedding", "encoder"}
        values = {key: value for key, value in self.require(name).items() if key not in overriding}
        return self.with_overrides(values, f"{self._config_name} ({name})".lstrip())

    def warn_unused(self) -> None:
        """Warn, once each, about the command-line flags that nothing has read."""
        reasons = IGNORED_FLAGS | _SOMETIMES_IGNORED
        for name in self.cli_flags:
            if name not in self._used:
                reason = reasons.get(name, "nothing in this command depends on it")
                warn(f"--{name} has no effect: {reason}.")
                self._used.add(name)


def _build_parser(script: str, optional: Sequence[str], required: Sequence[str]) -> Parser:
    parser = Parser(
        prog=f"pretrainer tencentpretrain {script}",
        allow_abbrev=True,
        argument_default=SUPPRESS,
        epilog="docs/guides/tencentpretrain.md says what differs from TencentPretrain.",
    )
    for name in dict.fromkeys([*required, *optional]):
        annotation = Flags.model_fields[name].annotation
        options: Keys = {"nargs": "+"} if get_origin(annotation) is tuple else {}
        if annotation is bool:
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
        parser.add_argument(f"--{name}", required=name in required, **options)
    return parser


def parse_settings(
    script: str,
    argv: Sequence[str],
    optional: Sequence[str],
    required: Sequence[str],
    defaults: Mapping[str, Any],
    positionals: Sequence[str] = (),
) -> tuple[Settings, list[str]]:
    """Parse a script's arguments, and return its settings and the values of its `positionals`."""
    parser = _build_parser(script, optional, required)
    for name in positionals:
        parser.add_argument(name)
    # PyTorch's launcher spells this flag with a hyphen.
    flags = vars(parser.parse_args([arg.replace("--local-rank", "--local_rank") for arg in argv]))
    values = [flags.pop(name) for name in positionals]
    path = user_path(flags.get("config_path", DEFAULT_CONFIG))
    if "config_path" not in flags and not ("config_path" in optional and path.is_file()):
        return Settings(flags, {}, _BERT_BASE | dict(defaults)), values
    if not path.is_file():
        raise UserError(f"--config_path: {path} does not exist. Check the path.")
    return Settings(flags, read_json(path), defaults, str(path)), values
