"""Formats the training examples that `preview` shows."""

import sys
from typing import Any

from pretrainer.cli.render.terminal_images import format_image
from pretrainer.core.console import escape_controls

LEGEND = "| marks a token where a prediction is scored, · any other, ⟦ ⟧ a special token."
PREFIXES = {
    "inputs": "",
    "decoder_inputs": "decoder: ",
    "pair_inputs": "second: ",
    "targets": "targets: ",
}


def _mark_tokens(pieces: list[dict[str, Any]]) -> str:
    """Join the tokens, following each with a mark that says whether it counts in the loss."""
    colour = sys.stdout.isatty()
    parts = []
    for piece in pieces:
        text = escape_controls(piece["text"].replace("\\", "\\\\")).replace("\n", "\\n")
        for mark in "|·⟦⟧":
            text = text.replace(mark, f"\\{mark}")
        mark = "|" if piece["scored"] else "·"
        if colour:
            mark = f"\x1b[{32 if piece['scored'] else 31}m{mark}\x1b[0m"
        parts.append((f"⟦{text}⟧" if piece["special"] else text) + mark)
    return "".join(parts)


def format_examples(examples: list[dict[str, Any]]) -> str:
    blocks = [LEGEND]
    for number, example in enumerate(examples, 1):
        facts = [f"{sum(len(example.get(name, ())) for name in PREFIXES)} tokens"]
        if "labels" in example:
            facts.append(f"{sum(label >= 0 for label in example['labels'])} scored")
        if "class" in example:
            facts.append(f"class {example.get('label', example['class'])}")
        heading = escape_controls(f"Example {number}, from {example['source']}: {', '.join(facts)}")
        rows = [PREFIXES[name] + _mark_tokens(pieces) for name, pieces in example["pieces"].items()]
        if "pictures" in example:
            if sys.stdout.isatty():
                for name, url in example["pictures"].items():
                    rows += [f"{name}:", format_image(url)]
            files = ", ".join(example.get("files", ["--out FOLDER writes them"]))
            rows.append(escape_controls(f"images: {files}"))
        blocks.append("\n".join([heading, *rows]))
    return "\n\n".join(blocks)
