"""The checks that come before a run, which need no torch and so fail fast."""

from typing import Any

from pretrainer.checkpoint import store
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import user_path
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.folder import RunFolder
from pretrainer.training.inputs import Inputs, load_inputs
from pretrainer.training.record import RunRecord, describe_data
from pretrainer.training.tokenizers import named_tokenizer


def resumed_inputs(config: Config, folder: RunFolder, record: RunRecord, step: int) -> Inputs:
    """Return the run's data, having checked that nothing that shapes its result has changed."""
    record.require_config(config)
    tokenizer = Tokenizer.read(folder.checkpoints.path(step) / store.TOKENIZER)
    still_there = config.tokenizer.path and user_path(config.tokenizer.path).exists()
    named = named_tokenizer(config.tokenizer) if still_there else None
    if named and named.vocabulary != tokenizer.vocabulary:
        raise UserError(
            f"tokenizer.path: the vocabulary in {config.tokenizer.path} has changed since the run "
            f"in {folder.path} began. Restore it, or name a new `out` to start another run."
        )
    inputs = load_inputs(config, tokenizer)
    record.require_data(config, inputs)
    return inputs


def start(config: Config, out: str) -> dict[str, Any]:
    folder = RunFolder(out)
    with folder.claimed():
        record, step = folder.inspect()
        if record and step:
            inputs = resumed_inputs(config, folder, record, step)
        else:
            inputs = load_inputs(config)
        if record and not step:
            # Nothing is lost by starting again; the same run keeps the steps that it was timed at.
            notice(f"The earlier run in {out} saved no checkpoint. Starting from step 0.")
            same = record.same_budget(config) and not record.differences(config)
            record = record if same and record.data == describe_data(inputs) else None
        from pretrainer.training.run import run

        return run(config, inputs, folder, record, step)
