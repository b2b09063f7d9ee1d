"""Applies the logits processors that a model's generation config asks for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pretrainer.model_io.generation_config import GenerationDefaults

_KEYS = {
    *("repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens"),
    *("forced_bos_token_id", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
}


def constraint_settings(defaults: GenerationDefaults) -> dict[str, Any]:
    """Return the constraints that the model sets, as arguments for `GenerationConfig`."""
    return defaults.model_dump(mode="json", include=_KEYS, exclude_defaults=True)


def _processors(settings: dict[str, Any], start: int, eos_ids: list[int], device: Any) -> Any:
    """Build the `transformers` logits processors in its order, for a prompt of `start` tokens."""
    import transformers as hf

    makers = {
        "repetition_penalty": lambda x: hf.RepetitionPenaltyLogitsProcessor(float(x)),
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda x: hf.NoBadWordsLogitsProcessor(x, eos_ids),
        "min_length": lambda x: hf.MinLengthLogitsProcessor(x, eos_ids, device),
        "min_new_tokens": lambda x: hf.MinNewTokensLengthLogitsProcessor(start, x, eos_ids, device),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "suppress_tokens": lambda x: hf.SuppressTokensLogitsProcessor(x, device),
        "begin_suppress_tokens": lambda x: hf.SuppressTokensAtBeginLogitsProcessor(
            x, start, device
        ),
    }
    return hf.LogitsProcessorList(make(settings[k]) for k, make in makers.items() if k in settings)


class Constraints:
    """The logits processors of each prompt in a batch."""

    def __init__(
        self,
        defaults: GenerationDefaults,
        prompts: Sequence[Sequence[int]],
        eos_ids: Sequence[int],
        device: torch.device,
    ) -> None:
        self._prompts = prompts
        settings = constraint_settings(defaults)
        self._by_row = [
            _processors(settings, len(prompt), list(eos_ids), device)
            for prompt in prompts
            if settings
        ]

    def __call__(self, scores: Tensor, generated: Sequence[Sequence[int]]) -> Tensor:
        """Adjust the scores of each row, given the tokens that it has generated so far."""
        if not self._by_row:
            return scores
        rows = []
        for row, processors in enumerate(self._by_row):
            ids = torch.tensor([[*self._prompts[row], *generated[row]]], device=scores.device)
            rows.append(processors(ids, scores[row : row + 1]))
        return torch.cat(rows)
