"""The phases at which a kill is aimed, and the function of Pretrainer that does each of them."""

import threading
from typing import Any

BACKGROUND = "saving in the background"

# The names are below `pretrainer.training`.
TRAINING_FUNCTIONS = {
    "branch.start.BranchStart.borrow": "copying the parent",
    "branch.start.BranchStart.plan": "planning the branch",
    "inputs.corpora.build_processor": "tokenizer training",
    "inputs.corpora.prepare_corpus": "preparing",
    "build.build_components": "setting up",
    "build.prepare_run_dir": "writing run.json",
    "branch.start.BranchStart.commit": "committing the branch",
    "callbacks.loggers.MetricsFile.__init__": "cutting the log",
    "trainer.Trainer.train_step": "steps",
    "checkpointer.Checkpointer._write": "saving",
    "checkpointer.store.Checkpoints._remove": "pruning",
    "validator.Validator.between_steps": "validation",
    "validator.Validator.final_metrics": "last validation",
    "final_export.export_model": "export",
    "finish.write_report": "report",
}
# The names are below `pretrainer.curation`, in the order in which a job calls them.
CURATION_FUNCTIONS = {
    "folder.OutputFolder._write_manifest": "writing the manifest",
    "shards._split": "splitting",
    "scan._scan_shard": "reading",
    "dedup.find._run_task": "matching duplicates",
    "dedup.find.choose_survivors": "choosing survivors",
    "dedup.survivors.choose_survivors": "choosing survivors",  # pickle looks for it here
    "folder.OutputFolder.start_writing": "clearing old output",
    "write._write_shard": "writing",
    "write._read_originals": "finding examples",
    "folder.OutputFolder.write_file_list": "listing files",
    "pipeline.render_report": "rendering the report",
    "folder.OutputFolder.finish": "finishing",
    "pipeline.task_files.remove_tree": "cleaning up",
}


def phase_of_call(phase: str, args: tuple[Any, ...]) -> str | None:
    """Return the phase of one call of a function above, or None if the call is not a phase."""
    if phase == "saving" and threading.current_thread() is not threading.main_thread():
        return BACKGROUND
    if phase == "cleaning up" and args[0].name != ".work":
        return None
    return phase
