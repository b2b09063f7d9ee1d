"""Drawing an image for a text, and writing a caption for an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import notice
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.media.features import open_vqgan
from pretrainer.inference.config import Decoding
from pretrainer.inference.decode_state import Decoder
from pretrainer.inference.generate import continue_rows, seeded, write
from pretrainer.inference.media_inputs import in_batches
from pretrainer.objectives.dalle import before_caption, before_codes

TEMPERATURE = 0.8  # the likeliest code at every patch is mostly the background


@torch.no_grad()
def draw(
    model: Any, tokenizer: Any, texts: Sequence[list[int]], length: int, options: Decoding
) -> list[np.ndarray]:
    """`length` is the one that texts had in training. Only codes can be written."""
    patches, first, generator = tokenizer.medium.patches, tokenizer.size, seeded(options)
    if long := sum(
        len(x) > length - len(tokenizer.frame.before + tokenizer.frame.after) for x in texts
    ):
        notice(f"Warning: {long:,} text(s) exceed the model's {length:,} tokens and are cut there.")
    if options.temperature is None and options.beams == 1:
        options = options.replace(temperature=TEMPERATURE)
    options, vqgan = (
        options.replace(max_new_tokens=patches.count),
        open_vqgan(tokenizer, model.device),
    )
    images: list[np.ndarray] = []
    with model.evaluating():
        for start in range(0, len(texts), options.batch_size):
            some = texts[start : start + options.batch_size]
            rows = [
                before_codes(tokenizer, x, length).tolist()
                for x in some
                for _ in range(options.beams)
            ]
            decoder = Decoder(
                model, rows, range(first, first + len(vqgan.table)), patches.count, True
            )
            codes = torch.tensor(write(decoder, options, [], generator)) - first
            images += list(vqgan.decode(codes.view(-1, *patches.grid)).cpu().numpy())
    return images


def caption_codes(model: Any, tokenizer: Any, codes: Sequence[Any], options: Decoding) -> list[str]:
    rows = [before_caption(tokenizer, x).tolist() for x in codes]
    room = min(options.max_new_tokens, model.arch.max_positions + 1 - len(rows[0]))
    return continue_rows(model, tokenizer, rows, options.replace(max_new_tokens=room), True)


def caption(
    model: Any, tokenizer: Any, corpora: Sequence[CorpusFiles], options: Decoding
) -> list[dict[str, str]]:
    vqgan, found = open_vqgan(tokenizer, model.device), []
    for names, pixels in in_batches(corpora, tokenizer.medium):
        codes = vqgan.encode(torch.from_numpy(np.stack(pixels))).flatten(1).tolist()
        texts = caption_codes(model, tokenizer, codes, options)
        found += [{"source": name, "text": x} for name, x in zip(names, texts, strict=True)]
    return found
