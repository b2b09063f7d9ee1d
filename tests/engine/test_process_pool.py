"""The process pool: order, retries and errors. tests/engine/test_ray.py covers Ray."""

import os
from functools import partial

import psutil
import pytest

from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.engine.base import open_engine
from pretrainer.engine.config import EngineConfig

from engine_tasks import process_id, square


@pytest.fixture
def pool():
    with open_engine(EngineConfig(workers=2)) as engine:
        yield engine


def test_a_single_task_or_worker_needs_no_process(pool):
    assert list(pool.map(process_id, [0], "")) == [os.getpid()]
    with open_engine(EngineConfig(workers=1)) as engine:
        assert set(engine.map(process_id, range(3), "")) == {os.getpid()}


@pytest.mark.integration
def test_results_keep_their_order_when_workers_die(pool, tmp_path):
    tasks = [*range(200), "die once", *range(5), "die", 7]
    results = pool.map(partial(square, tmp_path), tasks, "", on_crash=lambda task: f"{task}d")
    squares = [n * n for n in range(200)]
    assert list(results) == [*squares, "die once", *squares[:5], "died", 49]


@pytest.mark.integration
def test_failures_arrive_as_messages_and_leave_no_worker(tmp_path):
    with open_engine(EngineConfig(workers=2)) as engine:
        with pytest.raises(PretrainerError, match="Squaring: a worker died 4 times"):
            list(engine.map(partial(square, tmp_path), [1, "die"], "Squaring"))
        with pytest.raises(UserError, match=r"a\.txt, line 3"):
            list(engine.map(partial(square, tmp_path), [1, "refuse"], ""))
        workers = set(engine.map(process_id, range(8), ""))
    assert os.getpid() not in workers and not any(map(psutil.pid_exists, workers))


@pytest.mark.parametrize("address", ["local", "head", "head:99999", "http://head:8265", ""])
def test_an_address_that_could_start_a_cluster_is_refused(address):
    with pytest.raises(UserError, match="not the address of a running cluster"):
        EngineConfig.parse({"ray": address})
