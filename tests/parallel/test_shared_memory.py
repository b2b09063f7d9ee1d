"""Tests the collectives through shared memory against gloo's, on real ranks."""

import os
import sys

import pytest
from rank_gradients import check_shared_memory

from pretrainer.parallel.shared_memory import _map_if_same_file
from pretrainer.parallel.spawn import run_ranks
from pretrainer.training.launch import PRELOAD

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.mark.integration
def test_sums_equal_gloos_and_ranks_that_cannot_all_map_the_memory_use_gloo():
    assert run_ranks(check_shared_memory, 3, PRELOAD, needs_main=False) == "checked"


def test_a_file_of_an_unrelated_process_with_the_same_id_is_never_mapped(tmp_path):
    with (tmp_path / "notes").open("w+b") as file:
        file.truncate(64)
        assert _map_if_same_file(os.getpid(), file.fileno(), token=1, size=64) is None
