"""What a trained model makes of a few images or recordings, for the report."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pretrainer.data.media.features import open_vqgan
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.inference.config import Decoding
from pretrainer.inference.image_generation import caption_codes, draw
from pretrainer.inference.transcribe import transcribe
from pretrainer.models.base import ModelBase
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.parallel.device import to_device

COUNT = 6
SEARCHED, RETRIEVED = 128, 4  # images
Shown = tuple[str, str, str, dict[str, np.ndarray]]  # given, written, expected, and pictures


class _Cases:
    def __init__(self, model: Any, objective: Any, records: TokenizedDataset) -> None:
        self.model, self.objective, self.tokenizer = model, objective, objective.tokenizer
        self.source = objective.validation_source(records)

    def spread(self, count: int) -> list[int]:
        return sorted({number * len(self.source) // count for number in range(count)})

    def example(self, index: int) -> Any:
        return self.objective.example(self.source, index, np.random.default_rng(index))

    def outputs(self, *examples: Any) -> Any:
        return self.model(
            to_device(self.objective.collate(examples), self.model.device), returns="logits"
        )

    def text(self, index: int) -> str:
        return self.tokenizer.decode(self.source[index][1].tolist()).strip()


def _classified(cases: _Cases) -> list[Shown]:
    labels, shown = cases.model.arch.head.labels, []
    for example in map(cases.example, cases.spread(COUNT)):
        chance, guess = cases.outputs(example)["cls"][0].softmax(-1).max(-1)
        said = f"{labels[guess]} ({chance:.0%})"
        shown.append(("", said, labels[example["class"]], cases.objective.pictures_of(example)))
    return shown


def _filled(cases: _Cases) -> list[Shown]:
    vqgan, grid, shown = open_vqgan(cases.tokenizer), cases.objective.patches.grid, []
    for index in cases.spread(COUNT):
        example, codes = cases.example(index), cases.source.records.derived[cases.source[index][0]]
        guesses = cases.outputs(example)["mlm"][0, 1:].argmax(-1).cpu().numpy()
        both = np.stack([np.where(example["labels"][1:] == IGNORE, codes, guesses), codes])
        filled, coded = vqgan.decode(torch.from_numpy(both).view(2, *grid)).numpy()
        pictures = cases.objective.pictures_of(example) | {"filled in": filled, "its codes": coded}
        shown.append(("", "", "", pictures))
    return shown


def _retrieved(cases: _Cases) -> list[Shown]:
    examples, shown = list(map(cases.example, picks := cases.spread(SEARCHED))), []
    vectors = torch.cat([cases.outputs(example)["clr"][0] for example in examples])
    for number in range(0, len(picks), -(-len(picks) // COUNT)):
        order = (vectors[:, 1] @ vectors[number, 0]).argsort(descending=True).tolist()
        pictures = {
            f"found {n + 1}": examples[x]["pixels"] for n, x in enumerate(order[:RETRIEVED])
        }
        said = f"Its own image is number {order.index(number) + 1} of {len(order)}."
        pictures["its own"] = examples[number]["pixels"]
        shown.append((cases.text(picks[number]), said, "", pictures))
    return shown


def _matched(cases: _Cases) -> list[Shown]:
    shown = []
    for example in map(cases.example, cases.spread(COUNT)):
        chance = cases.outputs(example)["sp"][0].softmax(-1)[1]
        words = example["inputs"][example["segments"] == 0][len(cases.tokenizer.frame.before) : -1]
        text, truth = (
            cases.tokenizer.decode(words.tolist()),
            ("no match", "a match")[example["class"]],
        )
        shown.append((text, f"A match: {chance:.0%}", truth, cases.objective.pictures_of(example)))
    return shown


def _drawn(cases: _Cases) -> list[Shown]:
    model, tokenizer, picks, shown = cases.model, cases.tokenizer, cases.spread(COUNT), []
    texts = [cases.source[index][1].tolist() for index in picks]
    images = draw(model, tokenizer, texts * 2, cases.objective.seq_len, Decoding(seed=0))
    codes = [cases.source.records.derived[cases.source[index][0]] for index in picks]
    captions = caption_codes(model, tokenizer, codes, Decoding())
    for n, index in enumerate(picks):
        pictures = {"drawn": images[n], "drawn again": images[n + len(picks)]}
        (pictures["its own"],) = cases.objective.pictures_of(cases.example(index)).values()
        said = f"Its caption for the last: {captions[n]}" * bool(
            cases.objective.options.caption_rate
        )
        shown.append((cases.text(index), said, "", pictures))
    return shown


def _transcribed(cases: _Cases) -> list[Shown]:
    examples = list(map(cases.example, picks := cases.spread(COUNT)))
    texts = transcribe(cases.model, cases.tokenizer, [x["frames"] for x in examples], Decoding())
    return [
        ("", text or "(nothing)", cases.text(index), cases.objective.pictures_of(example))
        for index, example, text in zip(picks, examples, texts, strict=True)
    ]


_BY_HEAD: dict[tuple[str, str], Callable[[_Cases], list[Shown]]] = {
    ("images", "cls"): _classified,
    ("images", "mlm"): _filled,
    ("text beside images", "clr"): _retrieved,
    ("text with images", "sp"): _matched,
    ("text", "lm"): _drawn,
    ("speech", "lm"): _transcribed,
}


@torch.no_grad()
def media_samples(
    model: ModelBase, objective: MultimodalObjective, records: TokenizedDataset
) -> list[dict[str, Any]]:
    from pretrainer.media.images import as_url

    show = _BY_HEAD.get((objective.modality, objective.heads[-1]))
    with model.evaluating():
        shown = show(_Cases(model, objective, records)) if show else []
    return [
        {
            "prompt": given,
            "continuation": "\n" * bool(given and written) + written,
            "expected": expected,
            "pictures": {name: as_url(pixels) for name, pixels in pictures.items()},
        }
        for given, written, expected, pictures in shown
    ]
