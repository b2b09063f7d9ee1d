"""Our side as one rank: the `pretrainer` command, also telling what it held and waited for."""

import sys
import time

import torch

from pretrainer import api
from pretrainer.cli.main import main
from pretrainer.training.loop import Trainer
from pretrainer.training.saving import Saver

facts = {"stalls": []}
pause, train = Saver.on_pause, api.train


def held(trainer: Trainer) -> int:
    """Bytes behind the weights and the optimizer's state, with any padding."""
    tensors = [*trainer.placed.weights.values(), *trainer.optimizer.tensors().values()]
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def timed_pause(saver: Saver, trainer: Trainer) -> None:
    started = time.perf_counter()
    pause(saver, trainer)
    facts["stalls"].append(time.perf_counter() - started)
    facts["held"] = held(trainer)


def telling(*args: object) -> dict[str, object]:
    result = train(*args)
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return result | facts | {"gpu_mb": gpu / 1e6}


if __name__ == "__main__":
    api.train, Saver.on_pause = telling, timed_pause
    sys.exit(main(["train", *sys.argv[1:], "--json"]))
