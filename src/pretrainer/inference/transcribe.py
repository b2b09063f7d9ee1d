"""Transcribes audio with a speech-to-text model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.data.sampling.collate import collate
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.decode_state import DecodeState
from pretrainer.inference.generate import decode_answers, generate_ids, make_generator
from pretrainer.inference.prompts import batches_by_length
from pretrainer.models.model import sequence_batch
from pretrainer.nn.sequence_batch import SequenceBatch, pad
from pretrainer.objectives.s2t import add_frames, placeholder_ids
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.chat import stop_ids
from pretrainer.tokenization.tokenizer import Tokenizer

MAX_FRAMES = 24_000  # in one batch
SPARE_TOKENS = 16


@torch.no_grad()
def transcribe(
    model: Any, tokenizer: Tokenizer, clips: Sequence[np.ndarray], options: GenerationOptions
) -> list[str]:
    """Return the transcript of each clip, given as log-mel frames.

    Unless `max_new_tokens` is given, a transcript may have one token per 40 ms, and a few more.
    """
    texts: dict[int, str] = {}
    generator = make_generator(options)
    opening = tokenizer.decoder_start_ids
    with model.evaluating():
        for indices in batches_by_length(clips, MAX_FRAMES, options.batch_size):
            frames = [clips[index] for index in indices]
            batch = add_frames(collate([{"inputs": placeholder_ids(x)} for x in frames]), frames)
            sequences = sequence_batch(to_device(batch, model.device))
            memory = pad(model.encode(sequences), sequences.unpadded)
            copies = torch.arange(len(frames), device=model.device).repeat_interleave(options.beams)
            lengths = None if sequences.lengths is None else sequences.lengths[copies]
            source = SequenceBatch(sequences.tokens[copies], lengths), memory[copies]
            decoding = options
            if "max_new_tokens" not in options.model_fields_set:
                room = model.arch.max_positions - len(opening)
                decoding = options.replace(max_new_tokens=min(memory.shape[1] + SPARE_TOKENS, room))
            prompts = [opening] * len(copies)
            allowed = range(tokenizer.size)
            decoder = DecodeState(model, prompts, allowed, decoding.max_new_tokens, source=source)
            generated = generate_ids(decoder, decoding, stop_ids(tokenizer), generator)
            texts |= dict(zip(indices, decode_answers(tokenizer, generated), strict=True))
    return [texts[index] for index in range(len(clips))]
