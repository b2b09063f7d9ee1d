"""Each command: its call into the Python API, and its result as a person reads it."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from pretrainer import api
from pretrainer.cli.allocator import keep_freed_memory
from pretrainer.core.console import printable
from pretrainer.core.errors import UserError
from pretrainer.core.overrides import parse_override
from pretrainer.inference.config import Decoding

Outcome = tuple[dict[str, Any], str]


def _config(args: Namespace) -> list[Any]:
    """Return the recipe or file, or None, and then the overrides."""
    words = args.words
    named = words and ("=" not in words[0] or words[0].endswith("/config.yaml"))
    return words if named else [None, *words]


def _reading(args: Namespace) -> dict[str, Any]:
    keys = dict(map(parse_override, args.words))
    for key in keys:
        if not key.startswith("data.") or key in ("data.train", "data.valid", "data.seq_len"):
            raise UserError(f"{key}: this command takes only the data.* keys that say how to read.")
    return {key.removeprefix("data."): value for key, value in keys.items()}


def _lines(values: dict[str, Any]) -> str:
    shown = {name: f"{v:.4f}" if isinstance(v, float) else v for name, v in values.items()}
    return "\n".join(f"{name}: {value}" for name, value in shown.items())


def _train(args: Namespace) -> Outcome:
    keep_freed_memory()
    result = api.train(*_config(args))
    return result, _lines((result["valid"] or {}) | {"model": result["model"]}) * result["finished"]


def _prepare(args: Namespace) -> Outcome:
    result = api.prepare(*_config(args))
    return result, _lines({key: result[key] for key in ("records", "tokens", "skipped")})


def _marked(pieces: list[dict[str, Any]]) -> str:
    """Put `|` after a token whose prediction is scored and `·` after the others."""
    colour = sys.stdout.isatty()
    parts = []
    for piece in pieces:
        text = printable(piece["text"].replace("\\", "\\\\")).replace("\n", "\\n")
        for mark in "|·⟦⟧":
            text = text.replace(mark, f"\\{mark}")
        mark = "|" if piece["scored"] else "·"
        if colour:
            mark = f"\x1b[{32 if piece['scored'] else 31}m{mark}\x1b[0m"
        parts.append((f"⟦{text}⟧" if piece["special"] else text) + mark)
    return "".join(parts)


def _preview(args: Namespace) -> Outcome:
    if args.count < 1:
        raise UserError("--count: expected a number above 0.")
    result = api.preview(*_config(args), count=args.count)
    blocks = [
        "| marks a scored prediction of what follows, · an unscored one, ⟦ ⟧ a special token."
    ]
    for number, example in enumerate(result["examples"], 1):
        scored = sum(label >= 0 for label in example["labels"])
        blocks.append(
            f"Example {number}, from {printable(example['source'])}: {len(example['inputs'])} "
            f"tokens, {scored} scored\n{_marked(example['pieces'])}"
        )
    return result, "\n\n".join(blocks)


def _eval(args: Namespace) -> Outcome:
    keep_freed_memory()
    options = {"seq_len": args.seq_len, "device": args.device, **_reading(args)}
    result = api.evaluate(args.model, args.data, **options)
    return result, _lines(result)


def _generate(args: Namespace) -> Outcome:
    given = {key: v for key in Decoding.model_fields if (v := getattr(args, key)) is not None}
    result = api.generate(args.model, args.prompts, device=args.device, **given)
    pairs = zip(args.prompts, result["texts"], strict=True)
    text = "\n\n".join(prompt + continuation for prompt, continuation in pairs)
    return result, printable(text) if sys.stdout.isatty() else text


def _export(args: Namespace) -> Outcome:
    result = api.export(args.run, args.out, dtype=args.dtype)
    return result, _lines({"path": result["path"]})


def _tokenizer(args: Namespace) -> Outcome:
    options = {"kind": args.kind, "vocab_size": args.vocab_size, **_reading(args)}
    result = api.train_tokenizer(args.data, args.out, **options)
    return result, _lines(result)


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "train": _train,
    "prepare": _prepare,
    "preview": _preview,
    "eval": _eval,
    "generate": _generate,
    "export": _export,
    "tokenizer": _tokenizer,
}
