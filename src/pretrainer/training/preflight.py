"""The checks that come before a run, which need no torch and so fail fast."""

import base64
from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path, value_digest
from pretrainer.core.storage import local_copy
from pretrainer.parallel.comm import Comm
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, prepare_data
from pretrainer.training.inputs.tokenizer import named_tokenizer
from pretrainer.training.planning import parallel_checks
from pretrainer.training.run_dir.directory import RunDir
from pretrainer.training.run_dir.manifest import RunManifest, describe_data


def resumed_inputs(config: Config, folder: RunDir, record: RunManifest, step: int) -> PreparedData:
    """Return the run's data, having checked that nothing that shapes its result has changed."""
    record.require_config(config)
    tokenizer = Tokenizer.read(local_copy(folder.checkpoints.path(step) / store.TOKENIZER))
    still_there = config.tokenizer.path and user_path(config.tokenizer.path).exists()
    named = named_tokenizer(config.tokenizer) if still_there else None
    if named and not named.vocabulary.items() <= tokenizer.vocabulary.items():
        raise UserError(
            f"tokenizer.path: the vocabulary in {config.tokenizer.path} has changed since the run "
            f"in {folder.path} began. Restore it, or name a new `out` to start another run."
        )
    inputs = prepare_data(record.with_own_base(config), tokenizer, resumed=True)
    record.require_data(config, inputs)
    return inputs


def _shared_inputs(
    config: Config, own: PreparedData | None, resumed: bool, comm: Comm
) -> PreparedData:
    """With rank 0's tokenizer, the others find its tokens in the cache, or one of them per cache
    prepares them."""
    files = own.tokenizer.files if own else {}
    files = comm.broadcast_object(
        lambda: {name: base64.b64encode(x).decode() for name, x in files.items()}
    )
    tokenizer = Tokenizer({name: base64.b64decode(text) for name, text in files.items()})
    inputs = own or prepare_data(config, tokenizer, resumed)
    found = comm.all_gather_object(value_digest(describe_data(inputs)))
    if odd := [rank for rank, digest in enumerate(found) if digest != found[0]]:
        raise UserError(
            f"data: rank {odd[0]} finds other text than rank 0 does. "
            "Give every machine the same files."
        )
    return inputs


def start(config: Config, comm: Comm) -> dict[str, Any]:
    assert config.out is not None
    folder = RunDir(config.out)
    with folder.claimed(comm):
        with comm.extend_timeout():
            record, step = folder.inspect(comm)
            parallel_checks.require_config(
                config, comm.size, new=not step
            )  # a store is read only now
            if record and step:
                config = record.with_own_base(record.with_own_rules(config))
            inputs = None
            if comm.is_main and record and step:
                inputs = resumed_inputs(config, folder, record, step)
            elif comm.is_main:
                inputs = prepare_data(config)
            if inputs is None or comm.size > 1:
                inputs = _shared_inputs(config, inputs, step > 0, comm)
        if record and not step:
            # Nothing is lost by starting again; the same run keeps the steps that it was timed at.
            notice(f"The earlier run in {config.out} saved no checkpoint. Starting from step 0.")
            same = record.same_budget(config) and not record.differences(config)
            record = record if same and record.data == describe_data(inputs) else None
        from pretrainer.training.run import run

        return run(config, inputs, folder, record, step, comm)
