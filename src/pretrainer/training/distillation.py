"""Loads a run's teacher, and makes the checks that need a forward pass of either model."""

from typing import Any

from pretrainer.core.console import notice, quantity
from pretrainer.core.errors import UserError
from pretrainer.model_io.load.weights import open_weights
from pretrainer.models.parallelize import ParallelModel
from pretrainer.models.teacher import Teacher
from pretrainer.objectives.base import Objective
from pretrainer.parallel.comm import Comm
from pretrainer.training.inputs.teacher import KEY, TeacherSource
from pretrainer.training.planning.resolved_run import ResolvedRun

_UNUSUAL_HEAD = "does more to its logits than a linear layer, a scale and a cap"


def _check_transformers_teacher(model: Any, name: str, objective: Objective) -> None:
    if model.sees_ahead():
        raise UserError(f"{KEY}: {name} reads both ways. Name a causal language model.")
    if objective.isolates_documents and not model.keeps_documents_apart():
        raise UserError(
            f"data.isolate_documents: the teacher {name} lets the texts in a row see each other. "
            "Set it to false."
        )
    if model.output_head is None:
        raise UserError(
            f"{KEY}: {name} {_UNUSUAL_HEAD}, so they cannot be computed in chunks. Name another "
            "teacher."
        )


def _check_transformers_student(model: Any) -> None:
    # A shift outside the output layer would be a constant here, even if it is a trained parameter.
    if model.output_head is None or model.output_head.shift is not None:
        raise UserError(
            f"model: this {model.arch.family} {_UNUSUAL_HEAD}, so it cannot be a student. Use "
            "another model, or objective=lm."
        )


def load_teacher(
    source: TeacherSource,
    run: ResolvedRun,
    student: ParallelModel,
    objective: Objective,
    comm: Comm,
) -> Teacher:
    """Load this rank's share of the teacher, beside a student that has its weights."""
    stored, mesh, precision = source.model, student.mesh, run.hardware.precision
    if student.arch.hf_model:
        _check_transformers_student(student.model)
    try:
        _, read = open_weights(stored, comm)
        teacher = Teacher(stored.arch, read, objective.tokenizer.size, mesh, precision, run.kernels)
    except UserError as error:
        raise UserError(f"{KEY}: {error}") from None
    if stored.arch.hf_model:
        _check_transformers_teacher(teacher.model, stored.name, objective)
    size = quantity(teacher.model.num_parameters)
    held = f"{precision}, sharded" if mesh.dims.dp_shard > 1 else precision
    notice(f"Teacher: {stored.name}, {size} parameters; {stored.arch.summary}; held in {held}")
    return teacher
