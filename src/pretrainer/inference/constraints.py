"""The limits that a model's generation config puts on each next token."""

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
    """Return those that the model sets, as keys of a `GenerationConfig`."""
    return defaults.model_dump(mode="json", include=_KEYS, exclude_defaults=True)


def _processors(settings: dict[str, Any], start: int, ends: list[int], device: Any) -> Any:
    """Build those of `transformers`, in its order, for a prompt of `start` tokens."""
    import transformers as hf

    makers = {
        "repetition_penalty": lambda x: hf.RepetitionPenaltyLogitsProcessor(float(x)),
        "no_repeat_ngram_size": hf.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda x: hf.NoBadWordsLogitsProcessor(x, ends),
        "min_length": lambda x: hf.MinLengthLogitsProcessor(x, ends, device),
        "min_new_tokens": lambda x: hf.MinNewTokensLengthLogitsProcessor(start, x, ends, device),
        "forced_bos_token_id": hf.ForcedBOSTokenLogitsProcessor,
        "suppress_tokens": lambda x: hf.SuppressTokensLogitsProcessor(x, device),
        "begin_suppress_tokens": lambda x: hf.SuppressTokensAtBeginLogitsProcessor(
            x, start, device
        ),
    }
    return hf.LogitsProcessorList(make(settings[k]) for k, make in makers.items() if k in settings)


class Constraints:
    def __init__(
        self,
        defaults: GenerationDefaults,
        prompts: Sequence[Sequence[int]],
        ends: Sequence[int],
        device: torch.device,
    ) -> None:
        self._prompts, settings = prompts, constraint_settings(defaults)
        self._by_row = [
            _processors(settings, len(prompt), list(ends), device) for prompt in prompts if settings
        ]

    def __call__(self, scores: Tensor, written: Sequence[Sequence[int]]) -> Tensor:
        """Adjust the scores of each row, given the tokens that it has written so far."""
        if not self._by_row:
            return scores
        rows = []
        for number, (processors, prompt) in enumerate(
            zip(self._by_row, self._prompts, strict=True)
        ):
            ids = torch.tensor([[*prompt, *written[number]]], device=scores.device)
            rows.append(processors(ids, scores[number : number + 1]))
        return torch.cat(rows)
