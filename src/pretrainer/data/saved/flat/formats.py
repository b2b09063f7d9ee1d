"""Recognizes the format of a flat token file, and memory-maps its ids.

- Megatron: `NAME.bin` has only ids. `NAME.idx` gives their type and the documents' boundaries.
- llm.c and modded-nanogpt: 256 int32 values (magic number, version, token count), then the ids.
- NumPy: a real `.npy` file of integers, with one or two dimensions.
- nanoGPT and OLMo: only ids, even if the name ends in `.npy`.
"""

import codecs
import re
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pretrainer.core.errors import UserError, first_line
from pretrainer.data.io.decompress import ByteSource
from pretrainer.data.io.formats import File
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.data.store.token_shards import memory_map

MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLM_C_HEADER_BYTES = 1024
LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number; the others are dates too
# The first bytes of a zip archive or a pickle, as `torch.save` writes, and of llama.cpp's weights.
_CONTAINER = re.compile(
    rb"PK\x03\x04|\x80\x02\x8a\x0a|\x80[\x04\x05]\x95.{4}\0{4}|GGUF|lmgg|tjgg|.{4}\0{4}\{\"", re.S
)
_CONTROL = re.compile("[\0-\x08\x0e-\x1f]")
MIN_TEXT_BYTES = 256  # fewer bytes of token ids may have no control character by chance
SAMPLES, SAMPLE_BYTES = 16, 2**14
BATCH_SEQUENCES = 2**20


@dataclass
class TokenFile:
    """A flat token file, which may be the downloaded copy of a remote one."""

    path: Path
    name: str  # the path or URL to show in messages
    index: Path | None = None  # Megatron's `.idx` file


@dataclass
class MappedFile:
    """The ids of a file, and the document boundaries that its format states."""

    ids: np.ndarray
    offset: int = 0  # the size of the header, in bytes
    # Returns the positions from a start to a stop at which a document begins. Without it, only
    # end-of-text tokens show where documents end.
    boundaries: Callable[[int, int], np.ndarray] | None = None


def map_ids(path: Path, dtype: str, offset: int) -> np.ndarray:
    """Map everything after the first `offset` bytes of a file as values of `dtype`."""
    size = path.stat().st_size
    if size <= offset:
        return np.empty(0, dtype)
    return memory_map(path, "u1", size)[offset:].view(dtype)


def _map_counted(file: TokenFile, dtype: str, offset: int, count: int, source: str) -> np.ndarray:
    """Map the ids of a file, after checking that it holds the `count` that `source` states."""
    expected, size = offset + count * np.dtype(dtype).itemsize, file.path.stat().st_size
    if size != expected:
        raise UserError(
            f"{file.name} has {size:,} bytes, but {source} describes {count:,} tokens in "
            f"{expected:,} bytes. Copy or write it again."
        )
    return map_ids(file.path, dtype, offset)


def _batches(count: int) -> Iterator[slice]:
    for start in range(0, count, BATCH_SEQUENCES):
        yield slice(start, start + BATCH_SEQUENCES)
        limit_resident_pages()


def _map_megatron(file: TokenFile, index_path: Path) -> MappedFile:
    name = f"{file.name.rpartition('.')[0]}.idx"
    index = map_ids(index_path, "u1", 0)
    header = index[: MEGATRON_HEADER.size].tobytes().ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack(header)
    if magic != MEGATRON_MAGIC or version != 1 or code not in MEGATRON_DTYPES:
        raise UserError(
            f"{name} is not Megatron's index of integer token ids (MMIDIDX, version 1). Write it "
            "with Megatron's preprocess_data.py; older versions need --dataset-impl mmap."
        )
    damaged = UserError(f"{name} is truncated or damaged. Copy or write it again.")
    body = index[MEGATRON_HEADER.size :]
    if len(body) != 12 * sequences + 8 * documents:
        raise damaged
    lengths = body[: 4 * sequences].view("<i4")
    pointers = body[4 * sequences : 12 * sequences].view("<i8")  # in bytes
    first_sequences = body[12 * sequences :].view("<i8")  # of each document
    dtype = MEGATRON_DTYPES[code]
    width, count = np.dtype(dtype).itemsize, 0
    for batch in _batches(sequences):
        ends = count + np.cumsum(lengths[batch], dtype=np.int64)
        if lengths[batch].min() < 0 or ((ends - lengths[batch]) * width != pointers[batch]).any():
            raise damaged
        count = int(ends[-1])
    previous = 0
    for batch in _batches(documents):
        firsts = first_sequences[batch]
        if np.diff(firsts, prepend=previous, append=sequences).min() < 0:
            raise damaged
        previous = firsts[-1]

    def boundaries(start: int, stop: int) -> np.ndarray:
        # `np.searchsorted` would copy these arrays, since the header leaves them unaligned.
        low, high = (bisect_left(pointers, position * width) for position in (start, stop))
        chosen = slice(bisect_left(first_sequences, low), bisect_left(first_sequences, high))
        return pointers[low:high][first_sequences[chosen] - low] // width

    return MappedFile(_map_counted(file, dtype, 0, count, name), 0, boundaries)


def _map_numpy(file: TokenFile) -> MappedFile:
    try:
        array = np.load(file.path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{file.name} is not a whole NumPy array of integers ({first_line(error)}). "
            "Copy or write it again."
        ) from None
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise UserError(
            f"{file.name} holds a {array.dtype} array of shape {array.shape}. Token ids are "
            "integers in one dimension, or in rows in C order. Name other files."
        )
    ids = _map_counted(file, array.dtype.str, array.offset, array.size, "its header")
    if array.ndim == 1:
        return MappedFile(ids, array.offset)

    def row_starts(start: int, stop: int) -> np.ndarray:
        return np.arange(start + -start % array.shape[1], stop, array.shape[1])

    return MappedFile(ids, array.offset, row_starts)


def _sample(content: np.ndarray) -> np.ndarray:
    """Return evenly spaced blocks of a file's bytes, each aligned for every token width."""
    usable = len(content) // 8 * 8 or len(content)
    step = max(SAMPLE_BYTES, usable // SAMPLES // 8 * 8)
    blocks = [content[x : min(x + SAMPLE_BYTES, usable)] for x in range(0, usable, step)]
    return np.concatenate(blocks)


def _is_text(content: bytes) -> bool:
    """Return whether these bytes are text. In token ids, at least 5% are control characters."""
    if b" " not in content and b"\n" not in content:  # as in a run of one padding token
        return False
    if len(content) < MIN_TEXT_BYTES:
        text = content.decode(errors="replace")
        return "\ufffd" not in text and not _CONTROL.search(text)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "latin-1", errors="replace")
    return len(_CONTROL.findall(text)) < 0.01 * len(text)


def holds_text(file: File) -> bool:
    """Return whether a file begins with text, which may be compressed."""
    try:
        return _is_text(ByteSource(file).head(SAMPLE_BYTES))
    except UserError:  # `map_file` says what is wrong with it as a token file
        return False


def _is_half_precision(sample: np.ndarray) -> bool:
    """Return whether these are fp16 or bf16 weights, which as uint16 fit GPT-2's vocabulary.

    Half of such numbers are negative, and nearly all lie in a narrow range of exponents.
    """
    values = sample[: len(sample) // 2 * 2].view("<u2")
    magnitudes = values & 0x7FFF
    in_range = (magnitudes >= 0x0800) & (magnitudes < 0x4400)
    return len(values) >= 256 and 0.3 < (values >> 15).mean() < 0.7 and in_range.mean() > 0.9


def _detect_dtype(sample: np.ndarray, size: int, vocab_size: int) -> str:
    """Return the widest type under which nearly all values are small enough to be token ids.

    Two narrow ids that are read as one wide id give a huge number. The limit is well above the
    vocabulary's size, so that ids from a larger vocabulary are refused and not split in two.
    """
    limit = max(vocab_size, 2**20) if vocab_size > 256 else 2**16
    for dtype in ("<u8", "<u4"):
        width = np.dtype(dtype).itemsize
        values = sample[: len(sample) // width * width].view(dtype)
        nonzero = values[values > 0]  # padding with the id 0 looks the same at every width
        # If the size does not fit this type, it takes more evidence to call the file truncated.
        is_evidence = len(nonzero) >= (16 if size % width else 1)
        if is_evidence and (nonzero < limit).mean() >= 0.95:
            return dtype
    return "<u2"


def _map_headerless(file: TokenFile, stated: str, vocab_size: int) -> MappedFile:
    content = map_ids(file.path, "u1", 0)
    if not len(content):
        return MappedFile(np.empty(0, "<u2"))
    sample = _sample(content)
    if _is_half_precision(sample):
        raise UserError(f"{file.name} holds 16-bit floats, such as weights. Name a token file.")
    if stated != "uint8" and len(sample) >= MIN_TEXT_BYTES and _is_text(sample.tobytes()):
        raise UserError(
            f"{file.name} holds text, and not token ids. Name it apart from any token files, and "
            "without data.token_dtype."
        )
    if sample.max() <= 1:
        raise UserError(f"{file.name} is empty or a mask: its bytes are 0 or 1. Name a token file.")
    dtype = np.dtype(_detect_dtype(sample, len(content), vocab_size))
    if stated != "auto":
        if np.dtype(stated).itemsize < dtype.itemsize > 2 and vocab_size > 256:
            raise UserError(
                f"data.token_dtype: {file.name} holds {dtype.name} ids, and not {stated}. "
                "Remove this key."
            )
        dtype = np.dtype(stated).newbyteorder("<")
    elif dtype.itemsize == 2 and vocab_size > 2**16:
        raise UserError(
            f"{file.name} does not hold 32-bit ids, as a tokenizer of {vocab_size:,} tokens needs. "
            "Name the tokenizer that made it. If this is the one, set data.token_dtype=uint16."
        )
    if len(content) % dtype.itemsize:
        raise UserError(
            f"{file.name} has {len(content):,} bytes, which is not a whole number of {dtype.name} "
            "ids. If it is truncated, copy it again. If its type is another, set data.token_dtype."
        )
    return MappedFile(content.view(dtype))


def map_file(file: TokenFile, stated_dtype: str, vocab_size: int) -> MappedFile:
    """Map a token file of any format. `stated_dtype` is used only if the file states no type."""
    if file.index:
        return _map_megatron(file, file.index)
    with file.path.open("rb") as stream:
        start = stream.read(LLM_C_HEADER_BYTES)
    if start.startswith(b"\x93NUMPY"):
        return _map_numpy(file)
    magic, _, count = struct.unpack_from("<3i", start.ljust(12, b"\0"))
    if magic in LLM_C_DTYPES:
        ids = _map_counted(file, LLM_C_DTYPES[magic], LLM_C_HEADER_BYTES, count, "its header")
        return MappedFile(ids, LLM_C_HEADER_BYTES)
    is_other_llm_c_file = magic // 10_000 == 2024 and start.endswith(bytes(512))
    if is_other_llm_c_file or _CONTAINER.match(start):
        raise UserError(
            f"{file.name} holds a model's weights, a pickle or another tool's data, and not token "
            "ids. Name the token files. To start from a model, set model.path."
        )
    return _map_headerless(file, stated_dtype, vocab_size)
