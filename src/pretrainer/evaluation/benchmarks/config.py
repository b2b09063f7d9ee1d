"""Each benchmark's options, which are written `task.KEY=VALUE`."""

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


class Benchmark(Section):
    template: Location = "auto"
    """[A chat template](chat.md#templates), or `none` for a model that only continues text."""
    batch_size: Count = 8
    """Items at once."""
    limit: Count | None = None
    """Take only the first items or, in retrieval, evenly spaced ones of each size."""


class Retrieval(Benchmark):
    sizes: Sizes | None = None
    """The lines or topics in a case. LongEval's by default."""
    cases: Count = 50
    """Cases of each size, when they are generated."""
    seed: Whole = 0
    """Decides the generated cases."""


class Lines(Retrieval):
    keys: Annotated[
        Literal["words", "similar", "numbers", "letters", "uuid"],
        BeforeValidator(lambda name: _LONGEVAL_KEYS.get(str(name), name)),
    ] = "words"
    """What names a line in generated cases. LongEval's names for these serve too."""
    questions: Count = 1
    """Questions about each record, in cases to train on."""
    max_new_tokens: Count = 100
    """The longest reply."""


class Topics(Retrieval):
    max_new_tokens: Count = 50
    """The longest reply."""


class Choice(Benchmark):
    style: Literal["text", "letters"] = "text"
    """Score each choice's text, or list the choices and score their letters."""


class Questions(Benchmark):
    max_new_tokens: Count = 128
    """The longest reply."""


class Harness(Section):
    tasks: Annotated[tuple[str, ...], BeforeValidator(_several), Field(min_length=1)]
    """The names of the harness's tasks."""
    include_path: Location | None = None
    """A folder of further tasks."""
    shots: Whole | None = None
    """Solved examples before each item. The default is the task's own."""
    chat: bool = False
    """Put each item through the model's chat template."""
    batch_size: Count = 8
    """Items at once."""
    limit: Count | None = None
    """Take only the first items."""


BENCHMARKS: dict[str, type[Section]] = {
    "lines": Lines,
    "topics": Topics,
    "choice": Choice,
    "qa": Questions,
    "lm-eval": Harness,
}


def parse_benchmark(given: str | Mapping[str, Any], names: Any = BENCHMARKS) -> tuple[str, Any]:
    values = {"name": given} if isinstance(given, str) else dict(given)
    if (name := values.pop("name", "")) not in names:
        raise UserError(f"task: {name!r} is not a choice. {suggest(name, names)}")
    return name, BENCHMARKS[name].parse(values, "task.")
