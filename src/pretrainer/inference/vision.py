"""What a model makes of images: their classes, and their vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.config import value_or
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.sampling.collate import collate
from pretrainer.inference.config import Embedding, Predicting
from pretrainer.inference.media_inputs import image_batch, in_batches
from pretrainer.inference.text_encoder import embed_texts, finished_vectors
from pretrainer.models.model import sequence_batch
from pretrainer.nn.heads import pool
from pretrainer.objectives.base import concat_ids
from pretrainer.parallel.device import to_device


def _vectors(model: Any, batch: Any, pooling: str = "auto") -> Tensor:
    arch, rows = model.arch.second or model.arch, sequence_batch(batch)
    usual = arch.head.pooling if arch.head.labels or "clr" in arch.head.kinds else "mean"
    pooled = pool(model.encode(rows, second=True), rows, value_or(pooling, usual))  # type: ignore[arg-type]
    return model.heads["clr"].project(pooled, True) if "clr" in arch.head.kinds else pooled


@torch.no_grad()
def embed_images(
    model: Any, tokenizer: Any, corpora: Sequence[CorpusFiles], options: Embedding
) -> tuple[list[str], np.ndarray]:
    names, found = [], []
    for some, pixels in in_batches(corpora, tokenizer.medium):
        pooled = _vectors(
            model, image_batch(pixels, tokenizer.medium, model.device), options.pooling
        )
        names += some
        found.append(finished_vectors(pooled, options))
    return names, np.concatenate(found)


def _match_logits(model: Any, tokenizer: Any, batch: Any, text: str) -> Tensor:
    """ViLT reads each text together with each image."""
    before, _, after = tokenizer.frame
    room = model.arch.max_positions - len(before) - len(after)
    words, places = (
        concat_ids(before, tokenizer.encode(text)[:room], after),
        batch["inputs"].shape[1],
    )
    row = {
        "inputs": concat_ids(words, [0] * places),
        "segments": concat_ids(0 * words, [1] * places),
    }
    texts = to_device(collate([row] * len(batch["inputs"])), model.device)
    return model(batch | texts, returns="logits")["sp"][:, 1]


@torch.no_grad()
def classify_images(
    model: Any, tokenizer: Any, corpora: Sequence[CorpusFiles], options: Predicting
) -> list[dict[str, Any]]:
    """A model without classes of its own compares each image with a text for each label."""
    labels, predictions = options.labels or model.arch.head.labels, []
    prompts = [options.template.replace("{}", label) for label in options.labels]
    if "clr" in model.heads:
        texts = torch.from_numpy(
            embed_texts(model, tokenizer, prompts, Embedding(), model.arch.max_positions)
        )
        texts = texts.to(model.device) * model.heads["clr"].logit_scale.exp()
    for names, pixels in in_batches(corpora, tokenizer.medium):
        batch = image_batch(pixels, tokenizer.medium, model.device)
        if "clr" in model.heads:
            logits = _vectors(model, batch) @ texts.T
        elif prompts:
            logits = torch.stack([_match_logits(model, tokenizer, batch, x) for x in prompts], 1)
        else:
            logits = model(batch, returns="logits")["cls"]
        chances, classes = logits.softmax(-1).topk(min(options.top_k, len(labels)))
        rows = (x.tolist() for x in (classes, chances, logits, logits.softmax(-1)))
        for name, numbers, scores, own, every in zip(names, *rows, strict=True):
            top = [{"label": labels[n], "score": x} for n, x in zip(numbers, scores, strict=True)]
            predictions.append({"source": name, **top[0], "top": top, "logits": own, "prob": every})
    return predictions
