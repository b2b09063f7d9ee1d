"""Runs the `pretrainer` command as one rank, and adds its memory and save stalls to the result."""

import io
import json
import sys
import time
from contextlib import redirect_stdout

import torch

from pretrainer.cli.main import main
from pretrainer.training.trainer import Trainer

facts = {"stalls": []}
save_checkpoint = Trainer._save_checkpoint


def held(trainer: Trainer) -> int:
    """Bytes behind the weights and the optimizer's state, with any padding."""
    tensors = [*trainer.parallel_model.weights.values(), *trainer.optimizer.tensors().values()]
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def timed_save(trainer: Trainer, **options: bool) -> None:
    started = time.perf_counter()
    save_checkpoint(trainer, **options)
    if options:  # a periodic save, and not the one at the end of `fit`
        facts["stalls"].append(time.perf_counter() - started)
        facts["held"] = held(trainer)


def gpu_peak() -> int:
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0


if __name__ == "__main__":
    Trainer._save_checkpoint = timed_save
    with redirect_stdout(io.StringIO()) as printed:  # only the first rank has a result
        status = main(["train", *sys.argv[1:], "--json"])
    print(json.dumps(json.loads(printed.getvalue() or "{}") | facts | {"gpu_mb": gpu_peak() / 1e6}))
    sys.exit(status)
