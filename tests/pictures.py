"""Writes small image and audio corpora: drawn figures with captions, and tones with transcripts."""

import io
import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 60), "blue": (40, 60, 230), "black": (0, 0, 0)}
FIGURES = ("square", "ring", "bar")
TONES = {"low": 300, "middle": 900, "high": 2100}
KINDS = list(itertools.product(COLOURS, FIGURES))


def picture(number, rng, size=(16, 16)):
    """Return an image, its colour and its caption."""
    (colour, figure), (width, height) = KINDS[number % len(KINDS)], size
    paper = rng.integers(225, 256, (height, width, 3), np.uint8)
    pen, shift = ImageDraw.Draw(image := Image.fromarray(paper)), int(rng.integers(3))
    box = 1 + shift, 2, width - 4 + shift, height // 3 if figure == "bar" else height - 3
    if figure == "ring":
        pen.ellipse(box, outline=COLOURS[colour], width=max(2, width // 8))
    else:
        pen.rectangle(box, COLOURS[colour])
    caption = f"a {colour} {figure}"
    if number % 5 == 0:
        caption += " again"
    return image, colour, caption


def recording(rng, rate=16000):
    """Return samples, and the names of their tones."""
    names = rng.choice(list(TONES), rng.integers(2, 4))
    times = np.arange(int(rate * rng.uniform(0.08, 0.12))) / rate
    samples = np.concatenate([0.3 * np.sin(2 * np.pi * TONES[name] * times) for name in names])
    return samples + 0.003 * rng.standard_normal(len(samples)), " ".join(names)


def write_wav(path, samples, rate=16000):
    import soundfile  # only here, so that the tests without audio run without it

    soundfile.write(path, samples, rate)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def media_corpus(layout, count, seed=0, size=(16, 16)):
    """Write files, and the list of them that TencentPretrain would read."""
    rng, lines, folder = np.random.default_rng(seed), [], Path(f"{layout}-{seed}")
    folder.mkdir(exist_ok=True)
    for number in range(count):
        if layout == "transcribed":
            samples, text = recording(rng)
            write_wav(path := folder / f"{number}.wav", samples)
        else:
            image, colour, text = picture(number, rng, size)
            image.save(path := folder / f"{number}.png")
            text = {"labelled_images": colour, "images": ""}.get(layout, text)
        lines.append(f"{text}\t{path}".lstrip())
    (listing := folder.with_suffix(".tsv")).write_text("\n".join(lines) + "\n")
    return listing
