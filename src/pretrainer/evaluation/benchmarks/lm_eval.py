"""Tasks of EleutherAI's `lm-eval`, run on a model that we load."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError, first_line, missing_extra, suggest
from pretrainer.core.files import read_json, user_path
from pretrainer.evaluation.benchmarks.config import Harness
from pretrainer.evaluation.benchmarks.questions import Result
from pretrainer.model_io.load.pretrained import PretrainedSource


def require_harness() -> None:
    if not all(map(importlib.util.find_spec, ("lm_eval", "accelerate"))):
        raise missing_extra("The task lm-eval", "eval")


def _manager(options: Harness) -> Any:
    """The index of the shipped tasks takes long to build, so try the user's own first."""
    from lm_eval.tasks import TaskManager

    own = options.include_path and user_path(options.include_path)
    if own and not own.is_dir():
        raise UserError(f"task.include_path: {own} is not a folder. Name that of the YAML files.")
    for shipped in (False, True) if own else (True,):
        manager = TaskManager(include_path=str(own) if own else None, include_defaults=shipped)
        if not (missing := set(options.tasks) - set(manager.all_tasks)):
            return manager
    hint = suggest(name := min(missing), manager.all_tasks, "`lm-eval ls tasks` lists them.")
    raise UserError(f"task.tasks: lm-eval has no task {name}. {hint}")


def run_harness(saved: PretrainedSource, options: Harness, device: str) -> Result:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from pretrainer.model_io.load.auto_classes import load_tokenizer
    from pretrainer.model_io.mapping.hf_config import why_no_hf_class
    from pretrainer.model_io.save.export import export_saved
    from pretrainer.models.hf_wrapper.model import kind_of, model_class
    from pretrainer.parallel.device import pick_device

    if (
        why_no_hf_class(saved.arch)
        or "lm" not in saved.arch.head.kinds
        or saved.arch.embedding.speech
    ):
        raise UserError(f"{saved.name} is not a model of transformers that continues text.")
    if options.chat and not saved.require_tokenizer().chat_template:
        raise UserError(f"task.chat: {saved.name} has no chat template. Remove task.chat.")
    manager = _manager(options)
    with tempfile.TemporaryDirectory() as scratch:
        export_saved(saved, folder := Path(scratch) / "model")  # so that it opens no pickle
        model = model_class(
            read_json(folder / "config.json")["model_type"], kind_of(saved.arch)
        ).from_pretrained(folder)
        subject = HFLM(
            model.to(pick_device(device, "device")),
            backend="seq2seq" if saved.arch.decoder_layers else "causal",
            tokenizer=load_tokenizer(str(folder), False),
            batch_size=options.batch_size,
        )
        try:
            found = simple_evaluate(
                subject,
                tasks=list(options.tasks),
                num_fewshot=options.shots,
                limit=options.limit,
                apply_chat_template=options.chat,
                task_manager=manager,
                log_samples=False,
            )
        except Exception as error:  # it fetches data, and runs each task's own code
            raise UserError(
                f"lm-eval failed: {first_line(error)}. Check the task and the access to its data."
            ) from None
    results = {
        task: {
            k.removesuffix(",none"): float(v)
            for k, v in values.items()
            if "," in k and not isinstance(v, str)
        }
        for task, values in found["results"].items()
    }
    return {"results": results}, []
