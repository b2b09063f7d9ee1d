"""Loads the data of a new or a resumed run on every rank."""

import base64
from functools import partial

from pretrainer.checkpoint import store
from pretrainer.core.console import muted, warn
from pretrainer.core.storage import local_copy
from pretrainer.evaluation.benchmarks.suites import load_suites
from pretrainer.parallel.comm import Comm
from pretrainer.tokenization.processor import Processor
from pretrainer.training import preflight
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, prepare_data
from pretrainer.training.run_dir.previous import PreviousRun


def _warn_of_idle_gpus(config: Config, seconds: float) -> None:
    import torch

    if config.train.device != "cpu" and torch.cuda.device_count():
        warn(
            "the GPUs are idle while the data is tokenized, which takes about "
            f"{seconds / 3600:.1f} hours on this machine's cores. To free them, stop this run, and "
            "first run `pretrainer prepare` with the same config and PRETRAINER_CACHE on machines "
            "without GPUs."
        )


def _load_on_main_rank(config: Config, previous: PreviousRun, may_differ: bool) -> PreparedData:
    """Prepare the data. On a resume, check that nothing that affects the result has changed."""
    if tasks := config.validation.tasks:  # a mistake in them shows before the data is tokenized
        with muted(True):
            load_suites(tasks)
    on_slow = partial(_warn_of_idle_gpus, config)
    if not (previous.resumes and previous.manifest):
        return prepare_data(config, on_slow=on_slow)
    previous.manifest.require_same_config(config)
    processor = Processor.read(local_copy(previous.checkpoint / store.TOKENIZER))
    preflight.require_same_vocabulary(config, processor)
    data = prepare_data(
        previous.manifest.pin_base_model(config), processor, resumed=True, on_slow=on_slow
    )
    if not may_differ:
        previous.manifest.require_same_data(config, data)
    return data


def load_run_data(
    config: Config, previous: PreviousRun, comm: Comm, may_differ: bool = False
) -> PreparedData:
    """Prepare the data on rank 0, and then on the other ranks with rank 0's processor.

    The other ranks find the tokens in the cache. If a machine has a cache of its own, one of its
    ranks tokenizes the data again. A new branch's data `may_differ` from its checkpoint's.
    """
    data = _load_on_main_rank(config, previous, may_differ) if comm.is_main else None
    if data and comm.size == 1:
        return data
    files = data.processor.files if data else {}
    encoded = comm.broadcast_object(
        lambda: {name: base64.b64encode(content).decode() for name, content in files.items()}
    )
    base_step = comm.broadcast_object(lambda: data and data.base and data.base.checkpoint_step)
    if data is None:
        files = {name: base64.b64decode(text) for name, text in encoded.items()}
        data = prepare_data(
            config, Processor.from_files(files), previous.resumes, verified_step=base_step
        )
    preflight.require_same_data_on_all_ranks(data, comm)
    return data
