"""Runs the `generate_*` scripts and `cloze_test`."""

import random
from collections.abc import Sequence
from typing import Any

import torch

from pretrainer.api.inference import fill_mask, generate
from pretrainer.api.multimodal import load_for_inference, locate_media
from pretrainer.compat.tencentpretrain.commands import script_io
from pretrainer.compat.tencentpretrain.formats.model_import import resolve_model
from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.errors import UserError
from pretrainer.core.files import write_text
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.decode_state import DecodeState
from pretrainer.inference.generate import decode_answers, generate_ids, make_generator
from pretrainer.inference.prompts import ANY_MASK
from pretrainer.model_io.load.pretrained import find_model


def _sampling_options(settings: Settings) -> Keys:
    return {
        "temperature": settings.temperature,
        "top_k": settings.top_k or None,
        "top_p": settings.top_p or None,
        "seed": settings.seed if settings.is_set("seed") else None,
    }


def generate_text(settings: Settings) -> Keys:
    """Write two lines for each prompt: the prompt, and then the continued text or the answer."""
    if settings.enable_zero3:
        reason = "one process generates, with the whole model. Remove it."
        raise settings.unsupported("enable_zero3", reason)
    path = script_io.output_file(settings, "prediction_path")
    prompts = script_io.read_lines(settings)
    model = resolve_model(settings, "load_model_path")
    source = find_model(model)
    if source.arch.decoder_layers:
        prompts = script_io.truncate_texts(settings, source, prompts)
        new_tokens = max(1, settings.tgt_seq_length - 1)
    else:
        longest = max(len(source.require_tokenizer().encode_prompt(prompt)) for prompt in prompts)
        new_tokens = script_io.sequence_length(settings, source.arch.max_positions) - longest
        if new_tokens < 1:
            raise UserError(
                f"--seq_length: a prompt has {longest} tokens, which leaves no room. Raise it."
            )
    options = _sampling_options(settings) | {"batch_size": settings.batch_size}
    result = generate(model, prompts, max_new_tokens=new_tokens, **options)
    lines = []
    for prompt, text in zip(prompts, result["texts"], strict=True):
        lines += [prompt, prompt + text if result["continues"] else text]
    write_text(path, "".join(f"{line}\n" for line in lines))
    return {"path": str(path), "count": len(prompts)}


def cloze_test(settings: Settings) -> Keys:
    """Predict the masked tokens of each line. In a line with no mask, a random token is masked."""
    path = script_io.output_file(settings, "prediction_path")
    rng = random.Random(settings.seed)
    model = resolve_model(settings, "load_model_path")
    source = find_model(model)
    tokenizer = source.require_tokenizer()
    limit = script_io.sequence_length(settings, source.arch.max_positions) - 2
    texts, answers = [], []
    for line in script_io.read_lines(settings):
        spans = [] if ANY_MASK in line else tokenizer.encode_with_offsets(line)[1][:limit]
        start, stop = rng.choice(spans) if spans else (0, 0)
        texts.append(line[:start] + ANY_MASK + line[stop:] if spans else line)
        answers.append(line[start:stop].strip())
    predictions = fill_mask(model, texts, top_k=settings.topn)["masks"]
    lines = []
    for text, masks, answer in zip(texts, predictions, answers, strict=True):
        lines.append(text)
        for candidates in masks:
            lines.append("Predicted answer: " + " ".join(x["token"] for x in candidates))
        lines += [f"Correct answer: {answer}", ""] if answer else [""]
    write_text(path, "".join(f"{line}\n" for line in lines))
    return {"path": str(path), "count": len(texts)}


def _sample(
    settings: Settings,
    model: Any,
    prompt: list[int],
    allowed_ids: range,
    count: int,
    end_ids: Sequence[int] = (),
    forced: Sequence[int] = (),
) -> list[list[int]]:
    """Sample `--samples_num` outputs, each of the `forced` tokens and up to `count` new ones."""
    options = GenerationOptions.parse(_sampling_options(settings) | {"max_new_tokens": count})
    decoder = DecodeState(
        model, [prompt] * settings.samples_num, allowed_ids, len(forced) + count, True
    )
    for token in forced:
        decoder.append(torch.full((settings.samples_num,), token, device=model.device))
    return [
        [*forced, *new] for new in generate_ids(decoder, options, end_ids, make_generator(options))
    ]


@torch.no_grad()
def talk2face(settings: Settings) -> Keys:
    """Describe an image, or draw images of a text. The prompt starts with the task's name."""
    from pretrainer.inference.media_inputs import read_media_batches
    from pretrainer.media.images import decode, encode_png

    source = find_model(resolve_model(settings, "load_model_path"))
    model, processor = load_for_inference(source, "auto")
    if not processor.image_tokenizer:
        raise UserError("--vqgan_model_path is required here. Add it.")
    tokenizer = processor.require_text(["eos"], "dalle")
    text = []
    if settings.text_prefix_path:
        text = tokenizer.encode(script_io.read_lines(settings, "text_prefix_path")[0])
    vqgan = processor.load_vqgan(model.device)
    vq_offset = tokenizer.size  # VQ tokens follow the text vocabulary
    start, end = tokenizer.start_id, tokenizer.end_id
    assert start is not None and end is not None
    prompt = [start, *tokenizer.encode(settings.prompt.replace("_", " ")), end]
    if settings.image_prefix_path:
        images = locate_media(settings.image_prefix_path, source, "--image_prefix_path")
        _, pixels = next(read_media_batches(images, processor))
        image_ids = vq_offset + vqgan.encode(torch.tensor(pixels[0])[None])
        prompt += [*image_ids.flatten().tolist(), end]
        used = len(prompt) + len(text)
        new_tokens = min(settings.seq_length, model.arch.max_positions) - used
        if new_tokens < 1:
            raise UserError(
                f"--seq_length: the prefix has {used} tokens, which leaves no room. Raise it."
            )
        samples = _sample(settings, model, prompt, range(vq_offset), new_tokens, [end], text)
        texts = decode_answers(tokenizer, samples)
        return {"text": "\n".join(texts), "texts": texts}
    settings.require("text_prefix_path")
    patches = processor.patches
    vq_ids = range(vq_offset, vq_offset + len(vqgan.codebook))
    samples = _sample(settings, model, [*prompt, *text, end], vq_ids, patches.count)
    vq_tokens = (torch.tensor(samples) - vq_offset).view(-1, *patches.grid)
    paths = []
    for number, pixels in enumerate(vqgan.decode(vq_tokens)):
        paths.append(f"output-{number}.jpg")
        decode(encode_png(pixels.cpu().numpy())).save(paths[-1], quality=95)
    return {"text": "\n".join(paths), "images": paths}
