"""Each task's options, which are written `task.KEY=VALUE`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pretrainer.core.config import Count, Location, Section, Whole
from pretrainer.core.errors import UserError, suggest


def _several(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


Sizes = Annotated[tuple[Count, ...], BeforeValidator(_several), Field(min_length=1)]
_LONGEVAL_KEYS = {
    "LRT": "numbers",
    "LRT-ABCindex": "letters",
    "LRT-UUID": "uuid",
    "LRT-NL": "words",
}


class Task(Section):
    template: Location = "auto"  # or `none`, for a model that only continues text
    batch_size: Count = 8
    limit: Count | None = None  # items to take from the start of the data, or across each size


class Retrieval(Task):
    sizes: Sizes | None = None
    cases: Count = 50  # of each size, when they are generated
    seed: Whole = 0


class Lines(Retrieval):
    keys: Annotated[
        Literal["words", "similar", "numbers", "letters", "uuid"],
        BeforeValidator(lambda name: _LONGEVAL_KEYS.get(str(name), name)),
    ] = "words"
    questions: Count = 1  # about each record, in cases to train on
    max_new_tokens: Count = 100


class Topics(Retrieval):
    max_new_tokens: Count = 50


class Choice(Task):
    style: Literal["text", "letters"] = "text"


class Questions(Task):
    max_new_tokens: Count = 128


class Harness(Section):
    tasks: Annotated[tuple[str, ...], BeforeValidator(_several), Field(min_length=1)]
    include_path: Location | None = None
    shots: Whole | None = None
    chat: bool = False
    batch_size: Count = 8
    limit: Count | None = None


TASKS: dict[str, type[Section]] = {
    "lines": Lines,
    "topics": Topics,
    "choice": Choice,
    "qa": Questions,
    "lm-eval": Harness,
}


def parse_task(given: str | Mapping[str, Any], names: Any = TASKS) -> tuple[str, Any]:
    values = {"name": given} if isinstance(given, str) else dict(given)
    if (name := values.pop("name", "")) not in names:
        raise UserError(f"task: {name!r} is not a choice. {suggest(name, names)}")
    return name, TASKS[name].parse(values, "task.")
