"""The cases of each part, the most valuable first."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from typing import Any

from qualification.environment import MAX_WORKERS
from qualification.scheduler import Case
from qualification.workloads import WORKLOADS, Workload

SIDES = {
    "pretrainer": "qualification.pretrainer_side:measure",
    "plain": "qualification.plain_side:measure",
    "trainer": "qualification.trainer_side:measure",
}
COMPILED_AT_ONCE = 5  # models of one layer, each of which takes up to about 15 GB
REHEARSAL_SLACK = 4  # a rehearsal may share a few slow cores, so its cases get longer limits


def setup(part: int) -> Case:
    return Case(
        "setup",
        "qualification.machine:set_up",
        {"with_corpus": part > 1},
        max_seconds=150,
        min_seconds=1,
        is_setup=True,
    )


def _tests(name: str, file: str, keywords: str = "", shards: int = 1) -> list[Case]:
    """Return cases that share the tests in tests/gpu/`file` that match pytest's `-k keywords`."""
    return [
        Case(
            f"{name}/{shard + 1}" if shards > 1 else name,
            "qualification.correctness:run_tests",
            {"file": file, "keywords": keywords, "shard": shard, "shards": shards},
            max_seconds=300,
            min_seconds=20,
            at_once=MAX_WORKERS,
        )
        for shard in range(shards)
    ]


def _correctness() -> list[Case]:
    doctor = Case(
        "doctor", "qualification.correctness:run_doctor", max_seconds=240, at_once=MAX_WORKERS
    )
    return [
        *_tests("families", "test_training.py", "not every_objective"),
        *_tests("resume", "test_resume.py"),
        *_tests("kernels/eager", "test_kernels.py", "not compiled and not recurrent"),
        *_tests("host-sync", "test_host_sync.py"),
        *_tests("one-rank", "test_ranks.py", "one_rank"),
        doctor,
        *_tests("recurrent", "test_kernels.py", "recurrent"),
        *_tests("fork-server", "test_ranks.py", "fork_server"),
        *_tests("objectives/eager", "test_training.py", "every_objective and eager", shards=2),
        *_tests("kernels/compiled", "test_kernels.py", "compiled", shards=3),
        *_tests("gloo", "test_ranks.py", "gloo", shards=2),
        *_tests("several-gpus", "test_ranks.py", "not (one_rank or fork_server or gloo)", shards=2),
        *_tests(
            "objectives/compiled-bf16",
            "test_training.py",
            "every_objective and compiled and bf16",
            shards=6,
        ),
        *_tests(
            "objectives/compiled-fp32",
            "test_training.py",
            "every_objective and compiled and fp32",
            shards=6,
        ),
    ]


def _timed(model: str, side: str, workload: Workload, change: str = "", **options: Any) -> Case:
    name = f"{model}/{side}/{change}" if change else f"{model}/{side}"
    arguments = {"workload": asdict(workload), **options}
    return Case(name, SIDES[side], arguments, max_seconds=150, min_seconds=25)


def _compile_ahead(model: str, side: str, workload: Workload) -> Case:
    """Return a case that fills the compiler's cache for a timed case, beside others like it.

    Every side compiles block by block, so a model of one layer has the same graphs.
    """
    small = replace(workload, layers=1, batch_size=workload.micro_batch_size)
    arguments = {"workload": asdict(small), "compile_only": True}
    return Case(f"{model}/{side}/compile", SIDES[side], arguments, at_once=COMPILED_AT_ONCE)


def _speed(device: str) -> list[Case]:
    workloads = WORKLOADS
    if device == "cpu":
        workloads = {model: workload.tiny() for model, workload in WORKLOADS.items()}

    def changed(model: str, change: str, **options: Any) -> Case:
        return _timed(model, "pretrainer", workloads[model], change, **options)

    def attention(backend: str) -> Case:
        case = changed("1b", f"attention-{backend}", attention=backend)
        # AOTAutograd's cache ignores the choice of backend, and would return the default's graph.
        return replace(case, env={"TORCHINDUCTOR_AUTOGRAD_CACHE": "0"})

    def whole_graph(model: str) -> Case:
        case = _timed(model, "trainer", workloads[model], "whole-graph", whole_graph=True)
        return replace(case, max_seconds=300, min_seconds=90)

    headlines = [(model, side, workloads[model]) for model in workloads for side in SIDES]
    return [
        *(_compile_ahead(*headline) for headline in headlines),
        *(_timed(*headline) for headline in headlines),
        changed("1b", "deterministic", keys=["train.deterministic=true"]),
        changed("1b", "isolated", keys=["data.isolate_documents=true"]),  # as by default
        changed("1b", "loss-chunk-4096", loss_chunk_rows=4096),
        attention("flash"),
        changed("1b", "muon", keys=["optim.name=muon"]),
        changed("124m", "no-workers", keys=["data.workers=0"]),
        changed("1b", "micro-batch-auto", keys=["train.micro_batch_size=auto"]),
        changed("1b", "micro-batch-1", keys=["train.micro_batch_size=1"]),
        attention("cudnn"),
        changed("124m", "muon", keys=["optim.name=muon"]),
        changed("7b-8-layers", "deterministic", keys=["train.deterministic=true"]),
        *(whole_graph(model) for model in ("124m", "7b-8-layers", "1b")),
    ]


def _large_runs() -> list[Case]:
    first_rank = "qualification.fake_ranks:measure"
    return [
        Case(
            "llama-7b",
            first_rank,
            {"recipe": "llama-7b", "timed_steps": 2, "profile": True},
            max_seconds=130,
            min_seconds=40,
        ),
        Case(
            "llama-70b",
            first_rank,
            {"recipe": "llama-70b", "timed_steps": 1, "profile": False},
            max_seconds=190,
            min_seconds=60,
        ),
        Case("kill-and-resume", "qualification.real_run:run", max_seconds=500, min_seconds=180),
    ]


def of_part(part: int, device: str) -> list[Case]:
    if part == 1:
        cases = _correctness()
    elif part == 2:
        cases = _speed(device)
    else:
        cases = _large_runs()
    if device == "cpu":
        return [replace(case, max_seconds=REHEARSAL_SLACK * case.max_seconds) for case in cases]
    return cases


def select(cases: Sequence[Case], patterns: Sequence[str] | None) -> list[Case]:
    """Return the cases whose names match any shell-style pattern, in their usual order."""
    if not patterns:
        return list(cases)
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            raise ValueError(f"no case of this part matches {pattern!r}; --list prints their names")
    return [case for case in cases if any(fnmatchcase(case.name, x) for x in patterns)]
