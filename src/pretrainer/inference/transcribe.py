"""Transcribing recordings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.data.sampling.collate import collate
from pretrainer.inference.config import Decoding
from pretrainer.inference.decode_state import Decoder
from pretrainer.inference.generate import as_answers, seeded, write
from pretrainer.inference.prompts import like_lengths
from pretrainer.models.model import sequence_batch
from pretrainer.nn.sequence_batch import SequenceBatch, pad
from pretrainer.objectives.s2t import places_of, with_frames
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.tokenizer import Tokenizer

MAX_FRAMES = 24_000  # in one batch
SPARE_TOKENS = 16


@torch.no_grad()
def transcribe(
    model: Any, tokenizer: Tokenizer, recordings: Sequence[np.ndarray], options: Decoding
) -> list[str]:
    """Unless `max_new_tokens` is given, a text may have a token for each 40 ms, and a few more."""
    texts, generator, opening = dict[int, str](), seeded(options), tokenizer.decoder_opening
    with model.evaluating():
        for numbers in like_lengths(recordings, MAX_FRAMES, options.batch_size):
            some = [recordings[number] for number in numbers]
            batch = with_frames(collate([{"inputs": places_of(x)} for x in some]), some)
            rows = sequence_batch(to_device(batch, model.device))
            memory = pad(model.encode(rows), rows.unpadded)
            copies = torch.arange(len(some), device=model.device).repeat_interleave(options.beams)
            lengths = None if rows.lengths is None else rows.lengths[copies]
            source, decoding = (
                (SequenceBatch(rows.tokens[copies], lengths), memory[copies]),
                options,
            )
            if "max_new_tokens" not in options.model_fields_set:
                most = min(memory.shape[1] + SPARE_TOKENS, model.arch.max_positions - len(opening))
                decoding = options.replace(max_new_tokens=most)
            prompts, allowed = [opening] * len(copies), range(tokenizer.size)
            decoder = Decoder(model, prompts, allowed, decoding.max_new_tokens, source=source)
            written = write(decoder, decoding, stop_ids(tokenizer), generator)
            texts |= dict(zip(numbers, as_answers(tokenizer, written), strict=True))
    return [texts[number] for number in range(len(recordings))]
