"""The result of `inspect` as a person reads it, and the gate that it can be."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pretrainer.core.console import byte_size, counted, one_line, quantity

_FORMATS = {
    "zip": "PyTorch zip archive",
    "stream": "PyTorch stream from before 1.6",
    "npy": "NumPy file of objects",
    "torchscript": "TorchScript",
    "lfs": "Git LFS pointer",
    "unknown": "unknown format",
}
_SHOWN = 12  # tensors of a lone file


def _tensors(file: dict[str, Any], most: int | None) -> Iterator[str]:
    tensors, ties = file["tensors"], file["ties"]
    dtypes = ", ".join(x for x, _ in Counter(x["dtype"] for x in tensors.values()).most_common())
    tied = f"; {len(ties)} tied" * bool(ties)
    elements = quantity(file["elements"])
    yield f"  tensors: {len(tensors):,}, with {elements} elements ({dtypes}{tied})"
    shown = list(tensors.items())[:most]
    for key, tensor in shown:
        yield f"    {key}  {tensor['dtype']} {tensor['shape']}" + (
            f" = {ties[key]}" if key in ties else ""
        )
    if 0 < len(shown) < len(tensors):
        yield f"    and {len(tensors) - len(shown):,} more, which --tensors lists"


def _file(name: str, file: dict[str, Any], most: int | None) -> Iterator[str]:
    size = [] if file["bytes"] is None else [byte_size(file["bytes"])]
    facts = ", ".join([_FORMATS.get(file["format"], file["format"]), *size])
    yield f"{name} ({facts}): {file['verdict']}"
    if file["error"]:
        yield f"  {file['error'][0].upper()}{file['error'][1:]}"
    marks = dict.fromkeys(file["unknown"], " (unknown)") | dict.fromkeys(file["code"], " (code)")
    if file["pickle"]:
        names = ", ".join(x + marks.get(x, "") for x in file["imports"]) or "none"
        yield f"  imports{'' if file['imports_complete'] else ' so far'}: {names}"
    if file["tensors"]:
        yield from _tensors(file, most)
    if file["format"] == "zip" and file["checksums"] == "absent" and not file["error"]:
        yield "  It was saved without checksums, so its bytes are unchecked."


def _run(run: dict[str, Any]) -> Iterator[str]:
    model = "; its model is exported" * run["exported"]
    yield f"A Pretrainer run of {run['steps']} steps: {run['objective']}, {run['family']}{model}"
    for saved in run["checkpoints"]:
        state = f"step {saved['step']}, {saved['tokens']} tokens, checksums {saved['checksums']}"
        yield f"  {saved['path']}: {saved['error'] or state}"


def _lines(result: dict[str, Any], every_tensor: bool) -> Iterator[str]:
    files = result["files"]
    for name, file in files.items():
        yield from _file(name, file, None if every_tensor else _SHOWN * (len(files) == 1))
    if files:
        yield ""
    if result["run"]:
        yield from _run(result["run"])
    count = len(files) + len(result["other_files"])
    pickles = counted(result["pickles"], "pickle") if result["pickles"] else "no pickle found"
    yield f"{counted(count, 'file')}, {pickles}: {result['verdict']}."
    if result["left_out"]:
        yield f"Not examined: {', '.join(result['left_out'])}."
    if any(file["unknown"] for file in files.values()):
        yield "torch.load or pickle would import and call the unknown names. They may be harmless."
    if any(file["checksums"] == "unchecked" and not file["error"] for file in files.values()):
        yield "The tensors' bytes were not read. `convert` checks them, as --verify does on a disk."
    if result["fix"]:
        yield f"For a copy without pickles, run: {result['fix']}"


def show_findings(result: dict[str, Any], every_tensor: bool) -> str:
    return "\n".join(map(one_line, _lines(result, every_tensor)))


def objection(result: dict[str, Any], level: str) -> str | None:
    """Say why the gate `--fail-on LEVEL` stays shut, if it does."""
    keys = {"pickle": ["pickle"], "unknown": ["unknown", "code"], "code": ["code"]}[level]
    failing = [name for name, file in result["files"].items() if any(map(file.get, keys))]
    if not failing:
        return None
    names = ", ".join(failing[:3]) + f" and {len(failing) - 3} more" * (len(failing) > 3)
    return f"--fail-on {level} is met by {names}. For a copy without pickles, run: {result['fix']}"
