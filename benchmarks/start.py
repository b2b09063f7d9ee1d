"""What one rank draws and reads to start llama-70b on 512 ranks: python benchmarks/start.py

The ranks are fake and the files are sparse. Draws, reads and copies are counted instead of being
carried out, so this needs little memory. The arguments are `key=value` overrides.
"""

import io
import json
import math
import mmap
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrainer.checkpoint import sharded, store
from pretrainer.core.safetensors_header import header_bytes
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.hf_config import to_hf_config
from pretrainer.model_io.mapping.state_dict import weight_links
from pretrainer.models.architecture import Architecture
from pretrainer.models.build import build_on_meta
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.config import ParallelDims
from pretrainer.parallel.mesh import Mesh
from pretrainer.training.initial_weights import from_pretrained, from_scratch
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.data_stats import assume_data
from pretrainer.training.planning.estimate import cluster_hardware
from pretrainer.training.planning.gpu_specs import Cluster
from pretrainer.training.planning.resolve import resolve_from_stats

aten = torch.ops.aten
FILE_BYTES = 5 * 10**9


def pages_of(tensor: Tensor) -> int:
    """Count the memory pages that hold a vector's or a matrix's values."""
    matrix = torch.atleast_2d(tensor)
    matrix = matrix if matrix.stride(1) == 1 else matrix.T
    starts = matrix.data_ptr() + np.arange(len(matrix)) * matrix.stride(0) * matrix.itemsize
    first = starts // mmap.PAGESIZE
    last = (starts + matrix.shape[1] * matrix.itemsize - 1) // mmap.PAGESIZE
    return int((last - first + 1).sum() - (first[1:] == last[:-1]).sum())


class Counter(TorchDispatchMode):
    """Counts random values, and the bytes that are read from the files in `folder`.

    A memory-mapped file counts by whole pages, without the kernel's read-ahead.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.drawn = self.read = 0
        self._folder = str(folder)
        self._is_mapped: dict[int, bool] = {}

    def _in_file(self, tensor: object) -> bool:
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.dtype != torch.bfloat16:
            return False
        address = tensor.untyped_storage().data_ptr()
        if address not in self._is_mapped:
            lines = Path("/proc/self/maps").read_text().splitlines()
            spans = (line.split()[0].split("-") for line in lines if self._folder in line)
            self._is_mapped[address] = any(int(a, 16) <= address < int(b, 16) for a, b in spans)
        return self._is_mapped[address] and tensor.numel() > 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (aten.normal_.default, aten.uniform_.default) and args[0].is_cpu:
            self.drawn += args[0].numel()
            return args[0]
        if not func.is_view:
            self.read += mmap.PAGESIZE * sum(
                map(pages_of, filter(self._in_file, tree_leaves(args)))
            )
        return args[0] if func is aten.copy_.default else func(*args, **kwargs or {})

    @contextmanager
    def counting_reads(self) -> Iterator[None]:
        """Count what is read into buffers from safetensors files. Only headers are really read."""
        sizes: list[int] = []
        open_path = Path.open

        class SkippingFile(io.FileIO):
            def readinto(self, buffer: Any) -> int:
                sizes.append(len(buffer))
                return super().readinto(buffer) if self.tell() <= 8 else len(buffer)

        def open_file(path: Path, *args: Any, **kwargs: Any) -> Any:
            is_weights = path.suffix == ".safetensors" and path.parent.name == "checkpoint"
            return SkippingFile(path) if is_weights else open_path(path, *args, **kwargs)

        with mock.patch.object(Path, "open", open_file):
            yield
        self.read += sum(sizes)


def write_sparse(folder: Path, shapes: dict[str, tuple[int, ...]], code: str) -> dict[str, str]:
    """Write safetensors files that are all zeros and take no space. Return each tensor's file."""
    itemsize = sharded.DTYPES[code].itemsize
    files: dict[str, dict] = {}
    offset = 0
    for name, shape in shapes.items():
        size = itemsize * math.prod(shape)
        file = f"model-{offset // FILE_BYTES}.safetensors"
        files.setdefault(file, {})[name] = code, shape, size
        offset += size
    folder.mkdir()
    for file, tensors in files.items():
        with (folder / file).open("wb") as output:
            output.write(header_bytes(tensors))
            output.truncate(output.tell() + sum(size for *_, size in tensors.values()))
    return {name: file for file, tensors in files.items() for name in tensors}


def sparse_model(arch: Architecture, folder: Path) -> PretrainedSource:
    """Write a `transformers` folder in bf16, whose logits count as checked."""
    config = to_hf_config(arch, {})
    files = write_sparse(folder, {x.name: x.shape for x in weight_links(arch, config)}, "BF16")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return PretrainedSource(str(folder), folder, arch, config, checked=True)


@contextmanager
def sparse_checkpoint(arch: Architecture, folder: Path) -> Iterator[PretrainedSource]:
    """Write a checkpoint's weights in fp32, whose checksums count as verified."""
    shapes = {name: tuple(x.shape) for name, x in build_on_meta(arch).weights().items()}
    paths = [folder / file for file in set(write_sparse(folder, shapes, "F32").values())]
    (folder / store.STATE).touch()
    (folder / store.RUN).touch()
    with mock.patch.object(store, "tensor_files", return_value=paths):
        yield PretrainedSource(str(folder), folder, arch, None, checked=True, unmerged=arch)


def count(arch: Architecture, dims: ParallelDims, rank: int = 1) -> dict[str, int]:
    """Start one rank in three ways, and return what each has cost."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=dims.world_size)
    try:
        mesh = Mesh(torch.device("cpu"), dims)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name).resolve()
            with Counter(folder) as counter:
                model = from_scratch(arch, mesh, "bf16", 0, None)
            counts = {
                "held": sum(x.numel() for x in model.weights.values()),
                "drawn": counter.drawn,
            }
            with sparse_checkpoint(arch, folder / "checkpoint") as checkpoint:
                bases = {"model": sparse_model(arch, folder / "model"), "checkpoint": checkpoint}
                for kind, base in bases.items():
                    counter = Counter(folder)
                    with counter, counter.counting_reads():
                        from_pretrained(base, arch, mesh, "bf16", 0, None, SINGLE_PROCESS)
                    counts[kind] = counter.read
        return counts
    finally:
        dist.destroy_process_group()


def measure(*keys: str) -> dict[str, object]:
    overrides = ["parallel.processes=512", *keys, *sys.argv[1:]]
    config = load_config("llama-70b", overrides, data=False)
    hardware = cluster_hardware(config, Cluster(gpu="h100"), config.parallel.processes)
    run = resolve_from_stats(config, assume_data(config), hardware)
    counts = count(run.arch, run.dims)
    return {
        "layout": run.dims,
        "values held": f"{counts['held'] / 1e6:,.0f}M",
        "values drawn": f"{counts['drawn'] / 1e6:,.0f}M",
        "read from a bf16 model": f"{counts['model'] / 1e6:,.0f} MB",
        "read from a checkpoint": f"{counts['checkpoint'] / 1e6:,.0f} MB",
    }


if __name__ == "__main__":
    from common import table

    table("One rank's start of llama-70b", [measure(), measure("parallel.tensor=8")])
