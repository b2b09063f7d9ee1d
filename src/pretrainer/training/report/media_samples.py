"""Runs the trained model on a few images or audio clips, for the report."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.image_generation import caption_vq_tokens, generate_images
from pretrainer.inference.transcribe import transcribe
from pretrainer.models.base import ModelBase
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.processor import Processor

COUNT = 6
SEARCHED, RETRIEVED = 128, 4  # the images that a retrieval sample searches, and that it shows
Sample = tuple[str, str, str, dict[str, np.ndarray]]  # the prompt, output, expected text and images


class _Examples:
    """The validation examples, and the model to run on them."""

    def __init__(self, model: Any, objective: Any, dataset: TokenizedDataset) -> None:
        self.model = model
        self.objective = objective
        self.processor: Processor = objective.processor
        self.source = objective.validation_source(dataset)

    def spread_indices(self, count: int) -> list[int]:
        return sorted({n * len(self.source) // count for n in range(count)})

    def example(self, index: int) -> Any:
        return self.objective.example(self.source, index, np.random.default_rng(index))

    def logits(self, *examples: Any) -> Any:
        return self.model(
            to_device(self.objective.collate(examples), self.model.device), returns="logits"
        )

    def text(self, index: int) -> str:
        return self.processor.input_tokenizer.decode(self.source[index][1].tolist()).strip()


def _classify(data: _Examples) -> list[Sample]:
    labels = data.model.arch.head.labels
    samples = []
    for example in map(data.example, data.spread_indices(COUNT)):
        probability, predicted = data.logits(example)["cls"][0].softmax(-1).max(-1)
        output = f"{labels[predicted]} ({probability:.0%})"
        samples.append(
            ("", output, labels[example["class"]], data.objective.display_images(example))
        )
    return samples


def _fill_masked_patches(data: _Examples) -> list[Sample]:
    vqgan = data.processor.load_vqgan()
    grid = data.objective.patches.grid
    samples = []
    for index in data.spread_indices(COUNT):
        example = data.example(index)
        codes = data.source.dataset.features[data.source[index][0]]
        predicted = data.logits(example)["mlm"][0, 1:].argmax(-1).cpu().numpy()
        both = np.stack([np.where(example["labels"][1:] == IGNORE, codes, predicted), codes])
        filled, coded = vqgan.decode(torch.from_numpy(both).view(2, *grid)).numpy()
        images = data.objective.display_images(example) | {"filled in": filled, "its codes": coded}
        samples.append(("", "", "", images))
    return samples


def _retrieve(data: _Examples) -> list[Sample]:
    indices = data.spread_indices(SEARCHED)
    examples = list(map(data.example, indices))
    samples = []
    vectors = torch.cat([data.logits(example)["clr"][0] for example in examples])
    for n in range(0, len(indices), -(-len(indices) // COUNT)):
        order = (vectors[:, 1] @ vectors[n, 0]).argsort(descending=True).tolist()
        images = {
            f"found {rank}": examples[x]["pixels"] for rank, x in enumerate(order[:RETRIEVED], 1)
        }
        output = f"Its own image is number {order.index(n) + 1} of {len(order)}."
        images["its own"] = examples[n]["pixels"]
        samples.append((data.text(indices[n]), output, "", images))
    return samples


def _match(data: _Examples) -> list[Sample]:
    tokenizer = data.processor.input_tokenizer
    start = len(tokenizer.special_template.before)
    samples = []
    for example in map(data.example, data.spread_indices(COUNT)):
        probability = data.logits(example)["sp"][0].softmax(-1)[1]
        ids = example["inputs"][example["segments"] == 0][start:-1]
        text = tokenizer.decode(ids.tolist())
        truth = "a match" if example["class"] else "no match"
        samples.append(
            (text, f"A match: {probability:.0%}", truth, data.objective.display_images(example))
        )
    return samples


def _generate_images(data: _Examples) -> list[Sample]:
    model, processor = data.model, data.processor
    indices = data.spread_indices(COUNT)
    samples = []
    texts = [data.source[index][1].tolist() for index in indices]
    generated = generate_images(
        model, processor, texts * 2, data.objective.seq_len, GenerationOptions(seed=0)
    )
    codes = [data.source.dataset.features[data.source[index][0]] for index in indices]
    captions = caption_vq_tokens(model, processor.input_tokenizer, codes, GenerationOptions())
    for n, index in enumerate(indices):
        images = {"drawn": generated[n], "drawn again": generated[n + len(indices)]}
        (images["its own"],) = data.objective.display_images(data.example(index)).values()
        output = ""
        if data.objective.options.caption_rate:
            output = f"Its caption for the last: {captions[n]}"
        samples.append((data.text(index), output, "", images))
    return samples


def _transcribe(data: _Examples) -> list[Sample]:
    indices = data.spread_indices(COUNT)
    examples = list(map(data.example, indices))
    clips = [example["frames"] for example in examples]
    texts = transcribe(data.model, data.processor.input_tokenizer, clips, GenerationOptions())
    return [
        ("", text or "(nothing)", data.text(index), data.objective.display_images(example))
        for index, example, text in zip(indices, examples, texts, strict=True)
    ]


# By the objective's modality and its last head.
_SAMPLERS: dict[tuple[str, str], Callable[[_Examples], list[Sample]]] = {
    ("images", "cls"): _classify,
    ("images", "mlm"): _fill_masked_patches,
    ("text beside images", "clr"): _retrieve,
    ("text with images", "sp"): _match,
    ("text", "lm"): _generate_images,
    ("speech", "lm"): _transcribe,
}


@torch.no_grad()
def media_samples(
    model: ModelBase, objective: MultimodalObjective, dataset: TokenizedDataset
) -> list[dict[str, Any]]:
    """Return the report's samples for an image or audio objective, with images as data URLs."""
    from pretrainer.media.images import to_data_url

    sample_fn = _SAMPLERS.get((objective.requirements.modality, objective.heads[-1]))
    with model.evaluating():
        samples = sample_fn(_Examples(model, objective, dataset)) if sample_fn else []
    return [
        {
            "prompt": prompt,
            "continuation": f"\n{output}" if prompt and output else output,
            "expected": expected,
            "pictures": {name: to_data_url(pixels) for name, pixels in images.items()},
        }
        for prompt, output, expected, images in samples
    ]
