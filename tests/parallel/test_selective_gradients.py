"""Selective activation checkpointing gives one process's gradients on a split model."""

from functools import partial

import pytest
from rank_gradients import Case, check_cases

from pretrainer.nn.config import Kernels
from pretrainer.parallel.config import ParallelDims as Dims
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD


@pytest.mark.thorough
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_match_one_process(compiled):
    kernels = Kernels(loss="chunked", recompute="selective", compile=compiled)
    both = Dims(dp_shard=2, cp=2, tp=2)
    cases = {"tensor and context": Case(both, "gpt2", fields=("documents",), kernels=kernels)}
    if not compiled:
        cases["context"] = Case(Dims(dp_shard=4, cp=2), kernels=kernels)
        cases["pipeline, tensor, bf16"] = Case(
            Dims(pp=2, pp_chunks=2, tp=2), precision="bf16", kernels=kernels
        )
    assert run_ranks(partial(check_cases, cases), 4, PRELOAD, needs_main=False) == list(cases)
