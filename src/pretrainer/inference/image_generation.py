"""Generates an image for a text, or a caption for an image, with a model over VQ tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pretrainer.core.console import warn
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.decode_state import DecodeState
from pretrainer.inference.generate import generate_from_ids, generate_ids, make_generator
from pretrainer.inference.media_inputs import read_media_batches
from pretrainer.objectives.dalle import caption_prompt, image_prompt
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer

TEMPERATURE = 0.8  # greedy decoding would mostly pick the background's VQ token


@torch.no_grad()
def generate_images(
    model: Any,
    processor: Processor,
    texts: Sequence[list[int]],
    length: int,
    options: GenerationOptions,
) -> list[np.ndarray]:
    """Generate an image for each encoded text. `length` is the text length used in training."""
    tokenizer = processor.input_tokenizer
    patches = processor.patches
    first_vq_id = tokenizer.size  # VQ tokens come after the text vocabulary
    generator = make_generator(options)
    room = length - len(tokenizer.special_template.before + tokenizer.special_template.after)
    if num_long := sum(len(ids) > room for ids in texts):
        warn(f"{num_long:,} text(s) exceed the model's {length:,} tokens and are cut there.")
    if options.temperature is None and options.beams == 1:
        options = options.replace(temperature=TEMPERATURE)
    options = options.replace(max_new_tokens=patches.count)
    vqgan = processor.load_vqgan(model.device)
    allowed = range(first_vq_id, first_vq_id + len(vqgan.codebook))
    images: list[np.ndarray] = []
    with model.evaluating():
        for start in range(0, len(texts), options.batch_size):
            batch = texts[start : start + options.batch_size]
            prompts = [image_prompt(tokenizer, ids, length).tolist() for ids in batch]
            rows = [prompt for prompt in prompts for _ in range(options.beams)]
            decoder = DecodeState(model, rows, allowed, patches.count, answers=True)
            vq_tokens = torch.tensor(generate_ids(decoder, options, [], generator)) - first_vq_id
            images += list(vqgan.decode(vq_tokens.view(-1, *patches.grid)).cpu().numpy())
    return images


def caption_vq_tokens(
    model: Any, tokenizer: Tokenizer, vq_tokens: Sequence[Any], options: GenerationOptions
) -> list[str]:
    """Generate a caption for each image, given as VQ tokens."""
    rows = [caption_prompt(tokenizer, x).tolist() for x in vq_tokens]
    room = min(options.max_new_tokens, model.arch.max_positions + 1 - len(rows[0]))
    return generate_from_ids(model, tokenizer, rows, options.replace(max_new_tokens=room), True)


def caption_images(
    model: Any, processor: Processor, corpora: Sequence[CorpusFiles], options: GenerationOptions
) -> list[dict[str, str]]:
    """Generate a caption for each image in `corpora`."""
    vqgan = processor.load_vqgan(model.device)
    captions = []
    for names, pixels in read_media_batches(corpora, processor):
        vq_tokens = vqgan.encode(torch.from_numpy(np.stack(pixels))).flatten(1).tolist()
        texts = caption_vq_tokens(model, processor.input_tokenizer, vq_tokens, options)
        captions += [{"source": name, "text": x} for name, x in zip(names, texts, strict=True)]
    return captions
