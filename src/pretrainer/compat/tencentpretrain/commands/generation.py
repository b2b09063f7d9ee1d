"""The scripts that make a model write: `generate_*` and `cloze_test`."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pretrainer.api.inference import fill_mask, generate
from pretrainer.api.multimodal import loaded, located_media
from pretrainer.compat.tencentpretrain.importing import model_folder
from pretrainer.compat.tencentpretrain.launching import Keys
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.compat.tencentpretrain.tasks import length_for, output_file
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import write_text
from pretrainer.data.readers.documents import every_line
from pretrainer.inference.config import Decoding
from pretrainer.inference.decode_state import Decoder
from pretrainer.inference.generate import as_answers, seeded, write
from pretrainer.inference.prompts import ANY_MASK
from pretrainer.model_io.load.pretrained import PretrainedSource, find_model


def lines_of(settings: Settings, flag: str = "test_path") -> list[str]:
    if not (
        lines := [x.strip() for x in every_line(settings.needed(flag), f"--{flag}") if x.strip()]
    ):
        raise UserError(f"--{flag}: {getattr(settings, flag)} is empty. Give it a line of text.")
    return lines


def shortened(settings: Settings, saved: PretrainedSource, texts: Sequence[str]) -> list[str]:
    """Keep what fits in --seq_length, with the two special tokens."""
    tokenizer, room = (
        saved.require_tokenizer(),
        max(1, length_for(settings, saved.arch.max_positions) - 2),
    )
    ends = [tokenizer.encode_with_offsets(text)[1][room:] for text in texts]
    if count := sum(map(bool, ends)):
        notice(f"Warning: {count:,} text(s) exceed --seq_length {room + 2} and are cut there.")
    return [text[: rest[0][0]] if rest else text for text, rest in zip(texts, ends, strict=True)]


def _sampling(settings: Settings) -> Keys:
    keys = {"temperature": settings.temperature, "top_k": settings.top_k or None}
    return keys | {
        "top_p": settings.top_p or None,
        "seed": settings.seed if settings.given("seed") else None,
    }


def generate_text(settings: Settings) -> Keys:
    """Write each prompt, and under it the whole text or the answer."""
    if settings.enable_zero3:
        raise settings.refusal(
            "enable_zero3", "one process generates, with the whole model. Remove it."
        )
    path, prompts = output_file(settings, "prediction_path"), lines_of(settings)
    saved = find_model(model := model_folder(settings, "load_model_path"))
    if saved.arch.decoder_layers:
        prompts, room = shortened(settings, saved, prompts), max(1, settings.tgt_seq_length - 1)
    else:
        longest = max(len(saved.require_tokenizer().encode_prompt(prompt)) for prompt in prompts)
        if (room := length_for(settings, saved.arch.max_positions) - longest) < 1:
            raise UserError(
                f"--seq_length: a prompt has {longest} tokens, which leaves no room. Raise it."
            )
    result = generate(
        model, prompts, max_new_tokens=room, batch_size=settings.batch_size, **_sampling(settings)
    )
    pairs = zip(prompts, result["texts"], strict=True)
    write_text(path, "".join(f"{x}\n{x * result['continues']}{text}\n" for x, text in pairs))
    return {"path": str(path), "count": len(prompts)}


def cloze_test(settings: Settings) -> Keys:
    """A line without a mask of its own gets one at random."""
    path, lots, texts, hidden = (
        output_file(settings, "prediction_path"),
        random.Random(settings.seed),
        [],
        [],
    )
    saved = find_model(model := model_folder(settings, "load_model_path"))
    tokenizer, room = saved.require_tokenizer(), length_for(settings, saved.arch.max_positions) - 2
    for line in lines_of(settings):
        spans = [] if ANY_MASK in line else tokenizer.encode_with_offsets(line)[1][:room]
        start, stop = lots.choice(spans) if spans else (0, 0)
        texts.append(line[:start] + ANY_MASK * bool(spans) + line[stop:])
        hidden.append(line[start:stop].strip())
    found, lines = fill_mask(model, texts, top_k=settings.topn)["masks"], []
    for text, masks, answer in zip(texts, found, hidden, strict=True):
        lines += [
            text,
            *("Predicted answer: " + " ".join(x["token"] for x in own) for own in masks),
        ]
        lines += [f"Correct answer: {answer}", ""] if answer else [""]
    write_text(path, "".join(f"{line}\n" for line in lines))
    return {"path": str(path), "count": len(texts)}


def _sample(
    settings: Settings,
    model: Any,
    row: list[int],
    allowed: range,
    count: int,
    ends: Sequence[int],
    begun: Sequence[int] = (),
) -> list[list[int]]:
    options = Decoding.parse(_sampling(settings) | {"max_new_tokens": count})
    decoder = Decoder(model, [row] * settings.samples_num, allowed, len(begun) + count, True)
    for token in begun:
        decoder.append(torch.full((settings.samples_num,), token, device=model.device))
    return [[*begun, *new] for new in write(decoder, options, ends, seeded(options))]


@torch.no_grad()
def talk2face(settings: Settings) -> Keys:
    """Its prefix names the task, and then has a text to draw or an image to describe."""
    from pretrainer.data.media.features import open_vqgan
    from pretrainer.inference.media_inputs import in_batches
    from pretrainer.media.images import decode, png

    model, tokenizer = loaded(
        saved := find_model(model_folder(settings, "load_model_path")), "auto"
    )
    if not tokenizer.codebook:
        raise UserError("--vqgan_model_path is required here. Add it.")
    text = (
        tokenizer.encode(lines_of(settings, "text_prefix_path")[0])
        if settings.text_prefix_path
        else []
    )
    vqgan, first, end = open_vqgan(tokenizer, model.device), tokenizer.size, tokenizer.end_id
    row = [tokenizer.start_id, *tokenizer.encode(settings.prompt.replace("_", " ")), end]
    if settings.image_prefix_path:
        _, pixels = next(
            in_batches(
                located_media(settings.image_prefix_path, saved, "--image_prefix_path"),
                tokenizer.medium,
            )
        )
        row += [*(first + vqgan.encode(torch.tensor(pixels[0])[None])).flatten().tolist(), end]
        if (room := min(settings.seq_length, model.arch.max_positions) - len(row) - len(text)) < 1:
            raise UserError(
                f"--seq_length: the prefix has {len(row) + len(text)} tokens, which leaves no "
                "room. Raise it."
            )
        texts = as_answers(
            tokenizer, _sample(settings, model, row, range(first), room, [end], text)
        )
        return {"text": "\n".join(texts), "texts": texts}
    settings.needed("text_prefix_path")
    patches, paths = tokenizer.medium.patches, []
    codes = _sample(
        settings,
        model,
        [*row, *text, end],
        range(first, first + len(vqgan.table)),
        patches.count,
        [],
    )
    for number, pixels in enumerate(
        vqgan.decode((torch.tensor(codes) - first).view(-1, *patches.grid))
    ):
        paths.append(f"output-{number}.jpg")
        decode(png(pixels.cpu().numpy())).save(Path(paths[-1]), quality=95)
    return {"text": "\n".join(paths), "images": paths}
