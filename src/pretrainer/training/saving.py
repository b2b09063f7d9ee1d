"""Writing a trainer to a checkpoint, and reading it back."""

from dataclasses import asdict
from pathlib import Path

from pretrainer.checkpoint import store
from pretrainer.checkpoint.tensors import StoredTensors, save_tensors
from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import read_record, sync, write_record
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.folder import RunFolder, write_run
from pretrainer.training.loop import Callback, State, Trainer
from pretrainer.training.record import RunRecord


def read_state(checkpoint: Path) -> State:
    return State(**read_record(checkpoint / store.STATE, "state", store.VERSION))


def restore(trainer: Trainer, checkpoint: Path) -> None:
    trainer.model.load_weights(StoredTensors([checkpoint / store.WEIGHTS]))
    trainer.optimizer.load(StoredTensors([checkpoint / store.OPTIMIZER]))
    trainer.state = read_state(checkpoint)


class Saver(Callback):
    def __init__(
        self, folder: RunFolder, record: RunRecord, tokenizer: Tokenizer, every: int, saved: int
    ) -> None:
        self.folder, self.record, self.tokenizer = folder, record, tokenizer
        self.every, self.saved = every, saved

    def wants_pause(self, step: int) -> bool:
        return step % self.every == 0

    def on_pause(self, trainer: Trainer) -> None:
        # Weights that give no finite loss must not push good ones out.
        if not trainer.state.skips_in_a_row:
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        step, record = trainer.state.step, self.record.replace(checkpointed=True)
        if step == self.saved:
            return

        def write(folder: Path) -> None:
            save_tensors(trainer.model.weights(), folder / store.WEIGHTS)
            save_tensors(trainer.optimizer.tensors(), folder / store.OPTIMIZER)
            write_record(folder / store.STATE, "state", store.VERSION, asdict(trainer.state))
            write_run(folder, record)
            self.tokenizer.save(folder / store.TOKENIZER)

        try:
            sync(self.folder.metrics)  # a checkpoint is never ahead of the log
            self.folder.checkpoints.save(step, write, trainer.config.checkpoint.keep)
        except OSError as error:
            kept = f"The checkpoint of step {self.saved} is intact. " if self.saved else ""
            raise PretrainerError(
                f"Cannot save step {step} in {self.folder.checkpoints.folder}: {error.strerror}. "
                f"{kept}Free some space or repair the disk, then run the same command again."
            ) from None
        if not self.record.checkpointed:
            write_run(self.folder.path, record)
        self.record, self.saved = record, step
