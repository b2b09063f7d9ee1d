"""A GPT-2 subclass that also accepts a (batch, query, key) attention mask."""

from typing import Any

import torch
import transformers
from torch import Tensor


def _extend_prompt_mask(prompt: Tensor, length: int) -> Tensor:
    """Extend a prompt's mask to the generated tokens, which see what its last token sees."""
    size = prompt.shape[1]
    keys = torch.cat([prompt[:, -1], prompt.new_ones(len(prompt), length - size)], dim=1)
    mask = keys.bool()[:, None].expand(-1, length, -1).tril()
    mask[:, :size, :size] = prompt.bool()
    return mask


class GPT2LMHeadModel(transformers.GPT2LMHeadModel):
    """GPT-2, with the same weights, in which a 3-D attention mask replaces the causal mask.

    Such a mask can make a prefix bidirectional, for example.
    """

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        **options: Any,
    ) -> Any:
        tokens: Any = inputs_embeds if input_ids is None else input_ids
        if prompt_mask is not None and tokens.shape[1] >= prompt_mask.shape[1] > 1:  # not cached
            attention_mask = _extend_prompt_mask(prompt_mask, tokens.shape[1])
        if attention_mask is not None and attention_mask.ndim == 3:
            masked = ~attention_mask.bool()[:, None]
            attention_mask = masked.to(self.dtype) * torch.finfo(self.dtype).min
        return super().forward(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            labels=labels,
            **options,
        )

    def generate(self, *inputs: Any, attention_mask: Tensor | None = None, **options: Any) -> Any:
        """Generate text. New tokens attend to the prompt as the last row of a 3-D mask says."""
        if attention_mask is not None and attention_mask.ndim == 3:
            options["prompt_mask"] = attention_mask
            attention_mask = attention_mask[:, -1].long()
        return super().generate(*inputs, attention_mask=attention_mask, **options)
