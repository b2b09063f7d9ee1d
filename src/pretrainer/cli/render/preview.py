"""`preview`'s examples as a person reads them."""

import sys
from typing import Any

from pretrainer.cli.render.images import in_colours
from pretrainer.core.console import printable

LEGEND = "| marks a token where a prediction is scored, · any other, ⟦ ⟧ a special token."
NAMES = {
    "inputs": "",
    "decoder_inputs": "decoder: ",
    "pair_inputs": "second: ",
    "targets": "targets: ",
}


def _marked(pieces: list[dict[str, Any]]) -> str:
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


def show_examples(examples: list[dict[str, Any]]) -> str:
    blocks = [LEGEND]
    for number, example in enumerate(examples, 1):
        facts = [f"{sum(len(example.get(name, ())) for name in NAMES)} tokens"]
        if "labels" in example:
            facts.append(f"{sum(label >= 0 for label in example['labels'])} scored")
        if "class" in example:
            facts.append(f"class {example.get('label', example['class'])}")
        heading = printable(f"Example {number}, from {example['source']}: {', '.join(facts)}")
        rows = [NAMES[name] + _marked(pieces) for name, pieces in example["pieces"].items()]
        for name, url in example.get("pictures", {}).items() if sys.stdout.isatty() else ():
            rows += [f"{name}:", in_colours(url)]
        if "pictures" in example:
            files = ", ".join(example.get("files", ["--out FOLDER writes them"]))
            rows.append(printable(f"pictures: {files}"))
        blocks.append("\n".join([heading, *rows]))
    return "\n\n".join(blocks)
