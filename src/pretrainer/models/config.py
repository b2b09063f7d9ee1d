"""The `model` section, and how it becomes an Architecture."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from pretrainer.core.config import Auto, Count, Location, Section, chosen
from pretrainer.core.errors import UserError
from pretrainer.models.families import FAMILIES
from pretrainer.nn.config import Architecture, RopeScaling

Family = Literal["nanochat", "llama", "gpt2"]
Size = Literal["tiny", "mini", "small", "124m", "350m", "1b", "3b", "7b"]
# Keys that fix the weights' shapes or meaning, and keys that a loaded model may change.
STRUCTURE = (
    *("family", "layers", "width", "heads", "kv_heads", "ffn_width"),
    *("vocab_size", "tie_embeddings"),
)
ADJUSTABLE = ("dropout", "rope_base", "rope_scaling")


class ModelConfig(Section):
    path: Location | None = None
    family: Family | Auto = "auto"
    size: Size | Auto = "auto"
    layers: Count | Auto = "auto"
    width: Count | Auto = "auto"
    heads: Count | Auto = "auto"
    kv_heads: Count | Auto = "auto"
    ffn_width: Count | Auto = "auto"
    vocab_size: Count | Auto = "auto"
    tie_embeddings: bool | Auto = "auto"
    dropout: float | None = Field(default=None, ge=0, lt=1)
    rope_base: PositiveFloat | None = None
    rope_scaling: RopeScaling | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.path and self.size != "auto":
            raise ValueError("model.path brings its own size. Remove model.size.")
        if self.width != "auto" and self.heads != "auto" and self.width % self.heads:
            raise ValueError(
                f"set model.heads to a divisor of model.width={self.width}, not {self.heads}."
            )
        if self.family == "gpt2" and (self.rope_base or self.rope_scaling):
            raise ValueError(
                "gpt2 has no rotary positions. Remove model.rope_base and rope_scaling."
            )
        return self

    def _given(self, keys: tuple[str, ...]) -> dict[str, object]:
        values = {key: getattr(self, key) for key in keys}
        return {key: value for key, value in values.items() if value not in ("auto", None)}

    def architecture(
        self, family: str, layers: int, width: int, vocab_size: int, seq_len: int
    ) -> Architecture:
        """Describe a new model. The arguments stand in for whatever this section leaves open."""
        family = chosen(self.family, family)
        preset = FAMILIES[family]
        group = chosen(self.kv_heads, 1)
        unit = 2 * chosen(self.heads, group)
        width = chosen(self.width, -(-width // unit) * unit)
        heads = chosen(self.heads, _head_count(width, group))
        if family == "gpt2" and chosen(self.kv_heads, heads) != heads:
            raise UserError("model.kv_heads: gpt2 has no grouped queries. Remove it, or use llama.")
        derived = {
            "family": family,
            "vocab_size": vocab_size,
            "max_positions": seq_len,
            "layers": layers,
            "width": width,
            "heads": heads,
            "kv_heads": heads,
            "head_width": width // heads,
            "ffn_width": _gated_width(width) if preset.get("gated") else 4 * width,
        }
        return Architecture.parse(preset | derived | self._given(STRUCTURE + ADJUSTABLE))

    def adjust(self, loaded: Architecture, seq_len: int) -> Architecture:
        """Apply this section to the model at `path`, refusing what its weights cannot follow."""
        for key, value in self._given(STRUCTURE).items():
            if value != getattr(loaded, key):
                raise UserError(
                    f"model.{key}: {self.path} has {getattr(loaded, key)}, not {value}. "
                    f"Remove model.{key}."
                )
        if loaded.positions == "learned" and seq_len > loaded.max_positions:
            raise UserError(
                f"data.seq_len: {self.path} has {loaded.max_positions} positions, not {seq_len}. "
                "Lower data.seq_len."
            )
        longest = {"max_positions": max(seq_len, loaded.max_positions)}
        return Architecture.parse(loaded.model_dump() | self._given(ADJUSTABLE) | longest)

    def resolved(self, shape: Architecture) -> Self:
        return self.replace(**{key: getattr(shape, key) for key in (*STRUCTURE, "dropout")})


def _head_count(width: int, group: int) -> int:
    """Aim at heads 64 wide (32 below a width of 128, 128 from 2,048 on)."""
    wanted = 128 if width >= 2048 else 64 if width >= 128 else 32
    counts = [n for n in range(group, width + 1, group) if width % (2 * n) == 0] or [1]
    return min(counts, key=lambda count: abs(width / count - wanted))


def _gated_width(width: int) -> int:
    """Two thirds of the usual 4 * width, rounded up as Llama does."""
    unit = 256 if width >= 256 else 32
    return -(-8 * width // (3 * unit)) * unit
