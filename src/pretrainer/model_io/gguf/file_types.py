"""The types in which a GGUF file stores its tensors."""

import re
import shlex
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as TensorType

from pretrainer.core.errors import UserError, suggest

FILE_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
_BY_DTYPE = {"fp16": "f16", "bf16": "bf16", "fp32": "f32"}
_NEEDS_LLAMA_QUANTIZE = re.compile(r"q\d_k(_[sml])?|iq\d_[a-z]+|tq\d_0")
# llama.cpp adds these matrices to fp32 activations, or reads single rows of them as such.
_ALWAYS_F32 = ("position_embd.weight", "token_types.weight")
_ROUTER = ".ffn_gate_inp.weight"  # rounding it would send tokens to other experts


def choose_file_type(quantize: str | None, dtype: str, out: Path) -> str:
    """Return the member of `FILE_TYPES` that the options `quantize` and `dtype` ask for."""
    if dtype != "auto":
        if dtype not in _BY_DTYPE:
            raise UserError(f"dtype: {dtype!r} is not a choice. {suggest(dtype, _BY_DTYPE)}")
        if quantize is not None:
            raise UserError("--quantize and --dtype both set a GGUF file's type. Remove --dtype.")
        return _BY_DTYPE[dtype]
    name = "f16" if quantize is None else str(quantize).lower()
    name = _BY_DTYPE.get(name, name)
    if _NEEDS_LLAMA_QUANTIZE.fullmatch(name):
        plain = str(out.with_name(f"{out.stem}-f16.gguf"))
        command = shlex.join(["llama-quantize", plain, str(out), name.upper()])
        raise UserError(
            f"--quantize: only llama.cpp itself writes {name.upper()}. Export to {plain} without "
            f"--quantize, and then run: {command}"
        )
    if name not in FILE_TYPES:
        raise UserError(f"--quantize: {quantize!r} is not a choice. {suggest(name, FILE_TYPES)}")
    return name


def file_type_id(file_type: str) -> gguf.LlamaFileType:
    return gguf.LlamaFileType["ALL_F32" if file_type == "f32" else f"MOSTLY_{file_type.upper()}"]


def tensor_type(name: str, shape: tuple[int, ...], file_type: str, is_head: bool) -> TensorType:
    """Return the type of one tensor in a file of `file_type`.

    The output head suffers most from rounding, so it keeps 8 bits. A quantized type stores blocks
    of 32 values, and a matrix whose rows do not divide into those stays in f16.
    """
    if len(shape) == 1 or name in _ALWAYS_F32 or name.endswith(_ROUTER):
        return TensorType.F32
    chosen = TensorType["Q8_0" if is_head and file_type.startswith("q") else file_type.upper()]
    return TensorType.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[chosen][0] else chosen
