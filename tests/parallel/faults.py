"""An objective that injects faults into its ranks, given as FAULT="RANK:STEP:KIND ..."."""

import importlib
import os
import signal
import sys
import time
from pathlib import Path

import torch.distributed as dist

import pretrainer
from pretrainer.objectives.lm import LanguageModeling


def sleep_for_ever():
    time.sleep(600)


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "signal": lambda: os.kill(os.getpid(), signal.SIGUSR1),
    "kill-agent": lambda: os.kill(os.getppid(), signal.SIGKILL) or sleep_for_ever(),
    "hang": sleep_for_ever,
    "raise": lambda: 1 / 0,
}


def compile_only_small_graphs(graph, inputs, **options):
    """Stand in for a compiler that passes a toy function, and fails on a block."""
    if len(graph.graph.nodes) > 10:
        raise RuntimeError("this graph is too hard")
    return graph


@pretrainer.register_objective("faulty")
class Faulty(LanguageModeling):
    def step(self, *args):
        if os.environ.get("WEAK_COMPILER"):
            importlib.import_module(
                "torch._inductor.compile_fx"
            ).compile_fx = compile_only_small_graphs
        lines = Path("run/metrics.jsonl").read_text() if Path("run/metrics.jsonl").exists() else ""
        for fault in os.environ.get("FAULT", "").split():
            rank, step, kind = fault.split(":")
            due = lines.count('"loss"') >= int(step) and not Path(fault).exists()
            if due and dist.get_rank() == int(rank):
                Path(fault).touch()  # each happens once
                FAULTS[kind]()
        return super().step(*args)


if __name__ == "__main__":
    from pretrainer.cli.main import main

    sys.exit(main())
