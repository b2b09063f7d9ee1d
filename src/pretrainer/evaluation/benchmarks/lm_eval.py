"""Running tasks of EleutherAI's `lm-eval` harness on a model that Pretrainer loads."""

import importlib.util
import random
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pretrainer.core.errors import UserError, first_line, missing_extra, suggest
from pretrainer.core.files import read_json, user_path
from pretrainer.evaluation.benchmarks.config import Harness
from pretrainer.evaluation.benchmarks.questions import Result
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.models.architecture import Architecture
from pretrainer.tokenization.tokenizer import Tokenizer


def require_harness() -> None:
    if not all(map(importlib.util.find_spec, ("lm_eval", "accelerate"))):
        raise missing_extra("The task lm-eval", "eval")


def _task_manager(options: Harness) -> Any:
    """Return a TaskManager that has the requested tasks.

    Indexing the harness's built-in tasks is slow, so the user's folder is first tried alone.
    """
    from lm_eval.tasks import TaskManager

    folder = options.include_path and user_path(options.include_path)
    if folder and not folder.is_dir():
        raise UserError(
            f"task.include_path: {folder} is not a folder. Name that of the YAML files."
        )
    for built_in in (False, True) if folder else (True,):
        manager = TaskManager(
            include_path=str(folder) if folder else None, include_defaults=built_in
        )
        if not (missing := set(options.tasks) - set(manager.all_tasks)):
            return manager
    name = min(missing)
    hint = suggest(name, manager.all_tasks, "`lm-eval ls tasks` lists them.")
    raise UserError(f"task.tasks: lm-eval has no task {name}. {hint}")


@contextmanager
def _running_harness() -> Iterator[None]:
    """Word the harness's errors, and undo its seeding of the global random generators."""
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except Exception as error:  # the harness downloads data and runs each task's code
        raise UserError(
            f"lm-eval failed: {first_line(error)}. Check the task and the access to its data."
        ) from None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def load_tasks(options: Harness) -> Any:
    """Return a TaskManager, having checked that the data of the requested tasks loads."""
    manager = _task_manager(options)
    with _running_harness():
        manager.load(list(options.tasks))
    return manager


def require_supported(
    name: str, arch: Architecture, tokenizer: Tokenizer | None, options: Harness
) -> None:
    """Raise an error if the harness cannot run the model."""
    from pretrainer.model_io.mapping.hf_config import why_no_hf_class

    if why_no_hf_class(arch) or "lm" not in arch.head.kinds or arch.embedding.speech:
        raise UserError(f"{name} is not a model of transformers that continues text.")
    if options.chat and not (tokenizer and tokenizer.chat_template):
        raise UserError(f"task.chat: {name} has no chat template. Remove task.chat.")


def score_folder(
    folder: Path, arch: Architecture, options: Harness, manager: Any, device: Any
) -> dict[str, dict[str, float]]:
    """Run the harness on a model that Pretrainer has exported, and return each task's metrics."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    from pretrainer.model_io.load.auto_classes import load_tokenizer
    from pretrainer.models.hf_wrapper.model import hf_model_kind, model_class

    model_type = read_json(folder / "config.json")["model_type"]
    model = model_class(model_type, hf_model_kind(arch)).from_pretrained(folder)
    wrapped = HFLM(
        model.to(device),
        backend="seq2seq" if arch.decoder_layers else "causal",
        tokenizer=load_tokenizer(str(folder), False),
        batch_size=options.batch_size,
    )
    with _running_harness():
        output = simple_evaluate(
            wrapped,
            tasks=list(options.tasks),
            num_fewshot=options.shots,
            limit=options.limit,
            apply_chat_template=options.chat,
            task_manager=manager,
            log_samples=False,
        )
    return {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in values.items()
            if "," in key and not isinstance(value, str)
        }
        for task, values in output["results"].items()
    }


def run_harness(source: PretrainedSource, options: Harness, device: str) -> Result:
    """Export the model as a `transformers` class, and run the harness on it."""
    from pretrainer.model_io.save.export import export_pretrained
    from pretrainer.parallel.device import pick_device

    tokenizer = source.require_tokenizer() if options.chat else None
    require_supported(source.name, source.arch, tokenizer, options)
    manager = _task_manager(options)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        export_pretrained(source, folder)  # so that `transformers` never opens a pickle
        results = score_folder(folder, source.arch, options, manager, pick_device(device, "device"))
    return {"results": results}, []
