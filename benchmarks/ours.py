"""Runs the `pretrainer` command for a benchmark, pausing after each step until it is its turn."""

import json
import sys
import time
from contextlib import AbstractContextManager

from pretrainer.cli.main import main
from pretrainer.core.allocator import keep_freed_memory
from pretrainer.models.costs import count_flops

from common import PLAIN_RECIPE, wait_for_turn


def measure() -> None:
    from pretrainer.parallel.device import pick_device
    from pretrainer.training.planning import device_profile

    keep_freed_memory()
    print(json.dumps(device_profile.measure(pick_device("auto", "device")).model_dump()))


def train(words: list[str]) -> None:
    started = time.perf_counter()
    from pretrainer.api import training
    from pretrainer.training.callbacks.base import BuiltinCallback
    from pretrainer.training.trainer import Trainer

    facts = {}

    class TakeTurns(BuiltinCallback):
        def around_loop(self, trainer: Trainer) -> AbstractContextManager[object]:
            facts["startup_seconds"] = time.perf_counter() - started
            work = trainer.sampler.workload
            facts["flops_per_token"] = count_flops(trainer.run.arch, work) / work.tokens
            return super().around_loop(trainer)

        def should_sync(self, step: int) -> bool:
            return True

        def on_sync(self, trainer: Trainer) -> None:
            wait_for_turn()

    plain_train = training.train
    training.train = lambda *args: plain_train(*args, callbacks=[TakeTurns()]) | facts
    sys.exit(main(["train", *words, *PLAIN_RECIPE, "--json"]))


if __name__ == "__main__":
    measure() if sys.argv[1] == "measure" else train(sys.argv[2:])
