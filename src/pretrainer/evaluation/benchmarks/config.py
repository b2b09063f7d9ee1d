"""Each benchmark's options, which are written `task.KEY=VALUE`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pretrainer.core.config import Count, Location, Section, Whole
from pretrainer.core.errors import UserError, suggest


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int) else value


Sizes = Annotated[tuple[Count, ...], BeforeValidator(_as_list), Field(min_length=1)]
_LONGEVAL_KEYS = {
    "LRT": "numbers",
    "LRT-ABCindex": "letters",
    "LRT-UUID": "uuid",
    "LRT-NL": "words",
}


class Benchmark(Section):
    template: Location = "auto"
    """The [chat template](chat.md#templates), or `none` for a model that only continues text."""
    batch_size: Count = 8
    """The number of items in a batch."""
    limit: Count | None = None
    """The maximum number of items. Retrieval takes this many evenly spaced cases of each size;
    other benchmarks take the first ones."""


class Retrieval(Benchmark):
    sizes: Sizes | None = None
    """The numbers of lines or topics in a case. The default is LongEval's sizes."""
    cases: Count = 50
    """The number of cases to generate for each size."""
    seed: Whole = 0
    """The random seed for generated cases."""


class Lines(Retrieval):
    keys: Annotated[
        Literal["words", "similar", "numbers", "letters", "uuid"],
        BeforeValidator(lambda name: _LONGEVAL_KEYS.get(str(name), name)),
    ] = "words"
    """The style of the keys that name the lines in generated cases. LongEval's names for the styles
    also work."""
    questions: Count = 1
    """The number of questions in each case that is generated for training."""
    max_new_tokens: Count = 100
    """The maximum number of tokens in a reply."""


class Topics(Retrieval):
    max_new_tokens: Count = 50
    """The maximum number of tokens in a reply."""


class Choice(Benchmark):
    style: Literal["text", "letters"] = "text"
    """Whether to score each choice's text, or to list the choices and score their letters."""


class Questions(Benchmark):
    max_new_tokens: Count = 128
    """The maximum number of tokens in a reply."""


class Harness(Section):
    tasks: Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1)]
    """The names of the `lm-eval` tasks to run."""
    include_path: Location | None = None
    """A folder of additional `lm-eval` task definitions."""
    shots: Whole | None = None
    """The number of few-shot examples (`num_fewshot`). The default is set by each task."""
    chat: bool = False
    """Whether to apply the model's chat template to each item."""
    batch_size: Count = 8
    """The number of items in a batch."""
    limit: Count | None = None
    """The maximum number of items, taken from the start of each task."""


BENCHMARKS: dict[str, type[Section]] = {
    "lines": Lines,
    "topics": Topics,
    "choice": Choice,
    "qa": Questions,
    "lm-eval": Harness,
}


def parse_benchmark(task: str | Mapping[str, Any], names: Any = BENCHMARKS) -> tuple[str, Any]:
    """Return the benchmark's name, which must be among `names`, and its parsed options."""
    values = {"name": task} if isinstance(task, str) else dict(task)
    if (name := values.pop("name", "")) not in names:
        raise UserError(f"task: {name!r} is not a choice. {suggest(name, names)}")
    return name, BENCHMARKS[name].parse(values, "task.")


def refuse_unused(options: Any, keys: Sequence[str], where: str, prefix: str = "task.") -> None:
    for key in keys:
        if key in options.model_fields_set:
            raise UserError(f"{prefix}{key}: this has no effect {where}. Remove it.")


def refuse_unused_in_scoring(options: Any, has_data: bool, prefix: str = "task.") -> None:
    """Refuse the options for generating cases where they would change nothing."""
    refuse_unused(options, ["questions"], "outside `pretrainer cases`", prefix)
    if has_data:
        refuse_unused(options, ["cases", "seed", "keys"], "on cases from a file", prefix)
