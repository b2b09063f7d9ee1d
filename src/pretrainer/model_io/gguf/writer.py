"""Writes a `Layout` to a GGUF file, converting a block of rows at a time."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from math import prod
from operator import itemgetter
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType

from pretrainer.core.console import Progress, pluralize
from pretrainer.model_io.gguf.encoding import encoded_blocks
from pretrainer.model_io.gguf.file_types import file_type_id, tensor_type
from pretrainer.model_io.gguf.layout import Layout

_VALUE_TYPES = {
    bool: gguf.GGUFValueType.BOOL,
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def new_writer(layout: Layout, name: str, file_type: str) -> gguf.GGUFWriter:
    """Return a writer that holds the model's metadata. The vocabulary is added to it next."""
    writer = gguf.GGUFWriter(None, layout.architecture)
    writer.add_type("model")
    writer.add_name(name)
    writer.add_file_type(file_type_id(file_type))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_context_length(layout.context_length)
    for key, value in layout.metadata.items():
        full_key = key[1:] if key.startswith("/") else f"{layout.architecture}.{key}"
        writer.add_key_value(full_key, value, _VALUE_TYPES[type(value)])
    return writer


def write_file(writer: gguf.GGUFWriter, layout: Layout, file_type: str, path: Path) -> None:
    """Write the writer's metadata, and then the layout's tensors."""
    head = "output.weight" if "output.weight" in layout.tensors else "token_embd.weight"
    kinds, total_bytes = {}, 0
    for name, array in layout.tensors.items():
        kinds[name] = tensor_type(name, array.shape, file_type, name == head)
        size = prod(gguf.quant_shape_to_byte_shape(array.shape, kinds[name]))
        shape = layout.shapes.get(name, array.shape)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kinds[name])
        total_bytes += size
    if file_type != "f16" and (count := list(kinds.values()).count(TensorType.F16)):
        layout.notes.append(
            f"The file has {pluralize(count, 'tensor')} in f16, because {file_type} needs rows "
            "whose length is a multiple of 32."
        )
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer takes only whole tensors, so their blocks are appended here.
    with (
        path.open("ab") as file,
        ThreadPoolExecutor(1) as disk,
        Progress("Writing GGUF", total_bytes) as progress,
    ):
        flushing = disk.submit(os.fsync, file.fileno())
        for _, blocks in groupby(encoded_blocks(layout.tensors, kinds), key=itemgetter(0)):
            writer.write_padding(file, file.tell())
            for _, block in blocks:
                file.write(block.data)
                progress.update(file.tell())
            if flushing.done():  # flushing alongside leaves little to wait for at the end
                flushing.result()
                flushing = disk.submit(os.fsync, file.fileno())
        writer.write_padding(file, file.tell())
        flushing.result()
