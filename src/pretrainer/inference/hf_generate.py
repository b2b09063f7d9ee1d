"""Generation by a model that runs as its own class, which alone knows its kind of cache."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from pretrainer.core.errors import UserError
from pretrainer.inference.config import Decoding, defaults_of
from pretrainer.inference.constraints import constraint_settings
from pretrainer.inference.decode_state import Prompts, padded
from pretrainer.models.hf_wrapper.model import quietly
from pretrainer.tokenization.tokenizer import Tokenizer


def _settings(model: Any, tokenizer: Tokenizer, options: Decoding, ends: Sequence[int]) -> Any:
    from transformers import GenerationConfig

    defaults = defaults_of(options)
    constraints = constraint_settings(defaults)
    spare = range(tokenizer.size, model.arch.vocab_size)
    constraints["suppress_tokens"] = [*constraints.get("suppress_tokens", ()), *spare] or None
    search = {"length_penalty": defaults.length_penalty, "early_stopping": True}
    sampling = {
        "min_p": defaults.min_p,
        "temperature": options.temperature or 1.0,
        "top_k": options.top_k or 0,
        "top_p": options.top_p or 1.0,
    }
    return GenerationConfig(
        do_sample=options.samples,
        num_beams=options.beams,
        eos_token_id=list(ends) or None,
        pad_token_id=ends[0] if ends else 0,
        decoder_start_token_id=tokenizer.decoder_opening[0] if model.arch.decoder_layers else None,
        **(search if options.beams > 1 else {}),
        **constraints,
        **(sampling if options.samples else {}),
    )


def by_foreign_class(
    model: Any,
    tokenizer: Tokenizer,
    prompts: Prompts,
    options: Decoding,
    ends: Sequence[int],
    generator: torch.Generator,
) -> list[list[int]]:
    """Return the tokens that it writes for each prompt."""
    arch, settings = model.arch, _settings(model, tokenizer, options, ends)
    rows = padded([ids if arch.decoder_layers else ids[::-1] for ids in prompts], model.device)
    tokens, real = rows.tokens, rows.steps < rows.lengths[:, None]  # type: ignore[index]
    if not arch.decoder_layers:  # so the padding comes first
        tokens, real = tokens.flip(1), real.flip(1)
    given, room = 1 if arch.decoder_layers else tokens.shape[1], options.max_new_tokens
    if "learned" in arch.positions.kinds and (room := min(room, arch.max_positions - given)) < 1:
        raise UserError(f"The model has only {arch.max_positions:,} positions. Shorten the prompt.")
    settings.max_new_tokens = room
    with quietly(), torch.random.fork_rng(devices=[model.device] * (model.device.type == "cuda")):
        torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        model.inner.generation_config = settings
        written = model.inner.generate(input_ids=tokens, attention_mask=real.long())
    return [list(takewhile(lambda x: x not in ends, row)) for row in written[:, given:].tolist()]
