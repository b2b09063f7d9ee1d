"""Our side: the `pretrainer` command, pausing after each step until it is given a turn."""

import json
import sys
import time

from pretrainer.cli.main import main
from pretrainer.core.allocator import keep_freed_memory
from pretrainer.models.costs import count_flops

from common import wait_for_turn


def measure() -> None:
    from pretrainer.parallel.device import pick_device
    from pretrainer.training.planning import device_profile

    keep_freed_memory()
    print(json.dumps(device_profile.measure(pick_device("auto", "device")).model_dump()))


def train(words: list[str]) -> None:
    started = time.perf_counter()
    from pretrainer.api import training
    from pretrainer.training.trainer import Callback, Trainer

    class Turns(Callback):
        def wants_pause(self, step: int) -> bool:
            return True

        def on_pause(self, trainer: Trainer) -> None:
            wait_for_turn()

    run, train, facts = Trainer.run, training.train, {}

    def run_in_turns(trainer: Trainer, *args: object) -> None:
        facts["startup_seconds"] = time.perf_counter() - started
        work = trainer.batches.work
        facts["flops_per_token"] = count_flops(trainer.model.arch, work) / work.tokens
        trainer.callbacks = [*trainer.callbacks, Turns()]
        run(trainer, *args)

    Trainer.run = run_in_turns
    training.train = lambda *args: train(*args) | facts
    sys.exit(main(["train", *words, "--json"]))


if __name__ == "__main__":
    measure() if sys.argv[1] == "measure" else train(sys.argv[2:])
