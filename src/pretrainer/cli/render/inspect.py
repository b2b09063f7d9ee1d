"""Formats the result of `inspect`, and applies its `--fail-on` option."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pretrainer.core.console import byte_size, one_line, pluralize, quantity

_FORMAT_NAMES = {
    "zip": "PyTorch zip archive",
    "stream": "PyTorch stream from before 1.6",
    "npy": "NumPy file of objects",
    "torchscript": "TorchScript",
    "lfs": "Git LFS pointer",
    "unknown": "unknown format",
}
_MAX_TENSORS_SHOWN = 12  # for a single file without --tensors


def _tensor_lines(file: dict[str, Any], limit: int | None) -> Iterator[str]:
    tensors, ties = file["tensors"], file["ties"]
    dtype_counts = Counter(tensor["dtype"] for tensor in tensors.values())
    dtypes = ", ".join(dtype for dtype, _ in dtype_counts.most_common())
    tied = f"; {len(ties)} tied" if ties else ""
    elements = quantity(file["elements"])
    yield f"  tensors: {len(tensors):,}, with {elements} elements ({dtypes}{tied})"
    shown = list(tensors.items())[:limit]
    for key, tensor in shown:
        tied_to = f" = {ties[key]}" if key in ties else ""
        yield f"    {key}  {tensor['dtype']} {tensor['shape']}{tied_to}"
    if 0 < len(shown) < len(tensors):
        yield f"    and {len(tensors) - len(shown):,} more, which --tensors lists"


def _file_lines(name: str, file: dict[str, Any], limit: int | None) -> Iterator[str]:
    size = [] if file["bytes"] is None else [byte_size(file["bytes"])]
    facts = ", ".join([_FORMAT_NAMES.get(file["format"], file["format"]), *size])
    yield f"{name} ({facts}): {file['verdict']}"
    if file["error"]:
        yield f"  {file['error'][0].upper()}{file['error'][1:]}"
    marks = dict.fromkeys(file["unknown"], " (unknown)") | dict.fromkeys(file["code"], " (code)")
    if file["pickle"]:
        names = ", ".join(item + marks.get(item, "") for item in file["imports"]) or "none"
        yield f"  imports{'' if file['imports_complete'] else ' so far'}: {names}"
    if file["tensors"]:
        yield from _tensor_lines(file, limit)
    if file["format"] == "zip" and file["checksums"] == "absent" and not file["error"]:
        yield "  It was saved without checksums, so its bytes are unchecked."


def _run_lines(run: dict[str, Any]) -> Iterator[str]:
    model = "; its model is exported" if run["exported"] else ""
    yield f"A Pretrainer run of {run['steps']} steps: {run['objective']}, {run['family']}{model}"
    for checkpoint in run["checkpoints"]:
        state = "step {step}, {tokens} tokens, checksums {checksums}".format_map(checkpoint)
        yield f"  {checkpoint['path']}: {checkpoint['error'] or state}"


def _lines(result: dict[str, Any], every_tensor: bool) -> Iterator[str]:
    files = result["files"]
    limit = _MAX_TENSORS_SHOWN if len(files) == 1 else 0
    for name, file in files.items():
        yield from _file_lines(name, file, None if every_tensor else limit)
    if files:
        yield ""
    if result["run"]:
        yield from _run_lines(result["run"])
    count = len(files) + len(result["other_files"])
    pickles = pluralize(result["pickles"], "pickle") if result["pickles"] else "no pickle found"
    yield f"{pluralize(count, 'file')}, {pickles}: {result['verdict']}."
    if result["left_out"]:
        yield f"Not examined: {', '.join(result['left_out'])}."
    if any(file["unknown"] for file in files.values()):
        yield "torch.load or pickle would import and call the unknown names. They may be harmless."
    if any(file["checksums"] == "unchecked" and not file["error"] for file in files.values()):
        yield "The tensors' bytes were not read. `convert` checks them, as --verify does on a disk."
    if result["fix"]:
        yield f"For a copy without pickles, run: {result['fix']}"


def format_inspection(result: dict[str, Any], every_tensor: bool) -> str:
    return "\n".join(map(one_line, _lines(result, every_tensor)))


def fail_on_message(result: dict[str, Any], level: str) -> str | None:
    """Return the error message if any file meets `--fail-on LEVEL`, and otherwise None."""
    keys = {"pickle": ["pickle"], "unknown": ["unknown", "code"], "code": ["code"]}[level]
    failing = [name for name, file in result["files"].items() if any(map(file.get, keys))]
    if not failing:
        return None
    names = ", ".join(failing[:3])
    if len(failing) > 3:
        names += f" and {len(failing) - 3} more"
    return f"--fail-on {level} is met by {names}. For a copy without pickles, run: {result['fix']}"
