"""What a rank draws and reads at the start of a run shrinks with the number of ranks."""

import runpy
import sys
from pathlib import Path

import pytest

from pretrainer.parallel.config import ParallelDims

from support import arch_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")


def test_a_rank_draws_and_reads_little_more_than_it_holds():
    count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "start.py"))["count"]
    arch = arch_of("llama", 1, 4096, 8192, 64, heads=32, ffn_width=4096, init="normal")
    few, many = (count(arch, ParallelDims(dp_shard=ranks)) for ranks in (64, 512))
    for cost, per_value in (("drawn", 1), ("model", 2), ("checkpoint", 4)):
        assert many[cost] < few[cost] / 7
        assert 0.99 < many[cost] / (per_value * many["held"]) < 1.15
    columns = count(arch, ParallelDims(dp_shard=16, tp=4))
    assert columns["drawn"] <= columns["held"]
