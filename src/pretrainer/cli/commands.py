"""Each command: its call into the Python API, and its result as a person reads it."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pretrainer import api
from pretrainer.cli.examples import show_examples
from pretrainer.cli.findings import counted, objection, show_findings
from pretrainer.cli.forecast import show_forecast
from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.console import byte_size, one_line, printable
from pretrainer.core.errors import PretrainerError, UserError

Outcome = tuple[dict[str, Any], str]


class Failed(PretrainerError):
    """A failure whose result is printed all the same."""

    def __init__(self, message: str, exit_status: int, outcome: Outcome) -> None:
        super().__init__(message)
        self.exit_status, self.outcome = exit_status, outcome


def _config(args: Namespace) -> list[Any]:
    """Return the recipe or file, or None, and then the overrides."""
    words = args.words
    named = words and ("=" not in words[0] or words[0].endswith("/config.yaml"))
    return words if named else [None, *words]


def _reading(args: Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys that say how to read the data, and those of the objective."""
    from pretrainer.core.overrides import parse_override

    reading, objective = {}, {"name": args.objective} if args.objective else {}
    for key, value in map(parse_override, args.words):
        section, _, name = key.partition(".")
        if key == "objective" or (section == "objective" and args.command == "eval"):
            objective |= value if isinstance(value, dict) else {name or "name": value}
        elif section == "data" and name not in ("", "train", "valid", "seq_len"):
            reading[name] = value
        else:
            raise UserError(f"{key}: this command takes only the data.* keys that say how to read.")
    return reading, objective


def _lines(values: dict[str, Any]) -> str:
    shown = {name: f"{v:.4f}" if isinstance(v, float) else v for name, v in values.items()}
    return "\n".join(f"{name}: {value}" for name, value in shown.items())


def _train(args: Namespace) -> Outcome:
    keep_freed_memory()
    result = api.train(*_config(args))
    from pretrainer.parallel.launchers import find_seat

    if (seat := find_seat()) and seat.rank:
        return {}, ""
    return result, _lines((result["valid"] or {}) | {"model": result["model"]}) * result["finished"]


def _plan(args: Namespace) -> Outcome:
    keys = ("devices", "gpu", "per_node", "memory", "teraflops")
    result = api.plan(*_config(args), **{x: v for x in keys if (v := getattr(args, x)) is not None})
    return result, show_forecast(result)


def _prepare(args: Namespace) -> Outcome:
    result = api.prepare(*_config(args))
    return result, _lines({key: result[key] for key in ("records", "tokens", "skipped")})


def _preview(args: Namespace) -> Outcome:
    if args.count < 1:
        raise UserError("--count: expected a number above 0.")
    result = api.preview(*_config(args), count=args.count)
    return result, show_examples(result["examples"])


def _eval(args: Namespace) -> Outcome:
    keep_freed_memory()
    reading, objective = _reading(args)
    options = {"seq_len": args.seq_len, "objective": objective, "device": args.device}
    result = api.evaluate(args.model, args.data, **options, **reading)
    return result, _lines(result)


def _for_terminal(text: str) -> str:
    return printable(text) if sys.stdout.isatty() else text


def _generate(args: Namespace) -> Outcome:
    from pretrainer.inference.config import Decoding

    given = {key: v for key in Decoding.model_fields if (v := getattr(args, key)) is not None}
    result = api.generate(args.model, args.prompts, device=args.device, **given)
    pairs = zip(args.prompts, result["texts"], strict=True)
    texts = (prompt * result["continues"] + written for prompt, written in pairs)
    return result, _for_terminal(("\n\n" if result["continues"] else "\n").join(texts))


def _fill_mask(args: Namespace) -> Outcome:
    result = api.fill_mask(args.model, args.texts, top_k=args.top_k, device=args.device)
    lines = []
    for text, masks in zip(result["texts"], result["masks"], strict=True):
        lines.append(text)
        lines += ["  " + ", ".join(f"{x['token']!r} {x['score']:.1%}" for x in xs) for xs in masks]
    return result, _for_terminal("\n".join(lines))


def _embed(args: Namespace) -> Outcome:
    if bool(args.texts) == bool(args.lines):
        raise UserError("Give either texts, or --lines FILE.")
    from pretrainer.data.reader import every_line

    options = {key: getattr(args, key) for key in ("pooling", "normalize", "out", "device")}
    result = api.embed(args.model, args.texts or every_line(args.lines, "--lines"), **options)
    rows = (" ".join(f"{number:.6g}" for number in row) for row in result.get("embeddings", ()))
    return result, _lines(result) if args.out else "\n".join(rows)


def _export(args: Namespace) -> Outcome:
    result = api.export(args.run, args.out, dtype=args.dtype)
    return result, _lines({"path": result["path"]})


def _inspect(args: Namespace) -> Outcome:
    result = api.inspect(args.path, verify=args.verify, exclude=args.exclude)
    outcome = result, show_findings(result, args.tensors)
    if result["error"]:
        raise Failed(one_line(result["error"]), UserError.exit_status, outcome)
    if args.fail_on and (message := objection(result, args.fail_on)):
        raise Failed(one_line(message), PretrainerError.exit_status, outcome)
    return outcome


def _convert(args: Namespace) -> Outcome:
    result = api.convert(args.source, args.out, exclude=args.exclude)
    done = f"{counted(result['pickles'], 'pickle')} with {counted(result['tensors'], 'tensor')}"
    return result, f"Converted {done} into {result['path']} ({byte_size(result['bytes'])})."


def _tokenizer(args: Namespace) -> Outcome:
    reading, objective = _reading(args)
    options = {"kind": args.kind, "vocab_size": args.vocab_size, **reading}
    result = api.train_tokenizer(
        args.data, args.out, objective=objective.get("name", "lm"), **options
    )
    return result, _lines(result)


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "train": _train,
    "plan": _plan,
    "prepare": _prepare,
    "preview": _preview,
    "eval": _eval,
    "generate": _generate,
    "fill-mask": _fill_mask,
    "embed": _embed,
    "export": _export,
    "inspect": _inspect,
    "convert": _convert,
    "tokenizer": _tokenizer,
}
