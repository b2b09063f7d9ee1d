"""Generation through `transformers`, which alone knows the KV cache of a wrapped model."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from pretrainer.core.errors import UserError
from pretrainer.inference.config import GenerationOptions, defaults_of
from pretrainer.inference.constraints import constraint_settings
from pretrainer.inference.decode_state import Prompts, pad_prompts
from pretrainer.models.hf_wrapper.model import quiet_transformers
from pretrainer.tokenization.tokenizer import Tokenizer


def _generation_config(
    model: Any, tokenizer: Tokenizer, options: GenerationOptions, eos_ids: Sequence[int]
) -> Any:
    from transformers import GenerationConfig

    defaults = defaults_of(options)
    constraints = constraint_settings(defaults)
    unused_ids = range(tokenizer.size, model.arch.vocab_size)
    constraints["suppress_tokens"] = [*constraints.get("suppress_tokens", ()), *unused_ids] or None
    search = {"length_penalty": defaults.length_penalty, "early_stopping": True}
    sampling = {
        "min_p": defaults.min_p,
        "temperature": options.temperature or 1.0,
        "top_k": options.top_k or 0,
        "top_p": options.top_p or 1.0,
    }
    return GenerationConfig(
        do_sample=options.do_sample,
        num_beams=options.beams,
        eos_token_id=list(eos_ids) or None,
        pad_token_id=eos_ids[0] if eos_ids else 0,
        decoder_start_token_id=tokenizer.decoder_start_ids[0]
        if model.arch.decoder_layers
        else None,
        **(search if options.beams > 1 else {}),
        **constraints,
        **(sampling if options.do_sample else {}),
    )


def hf_generate(
    model: Any,
    tokenizer: Tokenizer,
    prompts: Prompts,
    options: GenerationOptions,
    eos_ids: Sequence[int],
    generator: torch.Generator,
) -> list[list[int]]:
    """Return the token ids that the wrapped model's `generate` produces for each prompt."""
    arch = model.arch
    config = _generation_config(model, tokenizer, options, eos_ids)
    left_padded = not arch.decoder_layers  # done by reversing, padding and reversing again
    sequences = pad_prompts([ids[::-1] if left_padded else ids for ids in prompts], model.device)
    tokens, real = sequences.tokens, sequences.token_mask
    assert real is not None
    if left_padded:
        tokens, real = tokens.flip(1), real.flip(1)
    prompt_length = 1 if arch.decoder_layers else tokens.shape[1]
    max_new_tokens = options.max_new_tokens
    if "learned" in arch.positions.kinds:
        max_new_tokens = min(max_new_tokens, arch.max_positions - prompt_length)
    if max_new_tokens < 1:
        raise UserError(f"The model has only {arch.max_positions:,} positions. Shorten the prompt.")
    cuda_devices = [model.device] if model.device.type == "cuda" else []
    config.max_new_tokens = max_new_tokens
    with quiet_transformers(), torch.random.fork_rng(devices=cuda_devices):
        torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        model.inner.generation_config = config
        outputs = model.inner.generate(input_ids=tokens, attention_mask=real.long())
    return [
        list(takewhile(lambda x: x not in eos_ids, row))
        for row in outputs[:, prompt_length:].tolist()
    ]
