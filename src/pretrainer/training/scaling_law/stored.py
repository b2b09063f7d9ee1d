"""The measurements of a ladder, as its scaling_law.json stores them.

The curves are not stored. Whoever reads the file fits them again, which takes no time.
"""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator

from pretrainer.core.config import Count, Section, Whole
from pretrainer.core.errors import UserError
from pretrainer.core.files import DamagedFile, read_versioned, user_path, write_versioned
from pretrainer.core.secrets import without_url_secrets
from pretrainer.training.config import Config

FILE = "scaling_law.json"
PAGE = "scaling_law.html"
KIND = "scaling-law"
VERSION = 1
MIN_BUDGETS = 3  # two give a line, and the third tests it


def format_flops(flops: float) -> str:
    """Format a budget as it is typed, such as 3e12 or 2.5e11."""
    mantissa, exponent = f"{flops:.2e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


class Optimum(Section):
    """The best trial of one budget, and where between its neighbours the true optimum lies."""

    budget: PositiveFloat
    run: str
    flops: PositiveFloat  # the budget, rounded to whole steps
    loss: PositiveFloat
    layers: Count
    width: Count
    flops_per_token: PositiveFloat  # interpolated between sizes
    lr: PositiveFloat  # interpolated between trials, for a model of `layers` and `width`
    # The rise of log(loss) with the squared log of the size's ratio to the best. It is None if
    # the best size has no neighbour on one side, so that the optimum may lie beyond it.
    curvature: NonNegativeFloat | None


class Source(Section):
    """A training corpus: its tokens in one epoch, and its share of a run's tokens."""

    tokens: PositiveFloat
    share: PositiveFloat


class DataFacts(Section):
    """What a forecast needs to know of the data, so that `plan` does not have to read it."""

    vocab_size: Whole
    tokenizer: tuple[str, str]  # the fingerprints of the input and the output tokenizer
    examples: Count  # in one epoch
    work: tuple[PositiveFloat, NonNegativeFloat, NonNegativeFloat]  # as in `Workload`
    sources: tuple[Source, ...] = Field(min_length=1)
    uniform_loss: PositiveFloat | None  # of guessing, if the objective has such a bound


class ScalingLaw(Section):
    requested: dict[str, Any]  # the ladder's config as it was given
    config: dict[str, Any]  # the same with the choices that all trials share
    data: DataFacts
    optima: tuple[Optimum, ...] = Field(min_length=MIN_BUDGETS)
    predicted_flops: PositiveFloat

    @field_validator("requested", "config")
    @classmethod
    def _without_credentials(cls, values: dict[str, Any]) -> dict[str, Any]:
        return without_url_secrets(values)

    @field_validator("config")
    @classmethod
    def _check_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        if Config.parse(values).data.seq_len == "auto":
            raise ValueError("it has no data.seq_len.")
        return values

    @field_validator("optima")
    @classmethod
    def _check_order(cls, optima: tuple[Optimum, ...]) -> tuple[Optimum, ...]:
        flops = [optimum.flops for optimum in optima]
        if flops != sorted(set(flops)):
            raise ValueError("the budgets must ascend.")
        return optima

    def write(self, folder: Path) -> None:
        write_versioned(folder / FILE, KIND, VERSION, self.model_dump(mode="json"))

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = read_versioned(path, KIND, VERSION)
        try:
            return cls.parse(fields)
        except UserError as error:
            raise DamagedFile(
                f"{path} is damaged: {error} Repeat the ladder's command to write it again."
            ) from None


def find_law(name: str) -> Path:
    """Return the file of the fit that `name` stands for: a ladder's folder, or the file itself."""
    path = user_path(name)
    file = path / FILE if path.is_dir() else path
    if not file.is_file():
        raise UserError(
            f"--fit: there is no {file}. Name the `out` of a finished `pretrainer sweep --ladder`."
        )
    return file
