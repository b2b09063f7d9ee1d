"""Inference with image models: classifying and embedding images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.config import value_or
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.sampling.collate import collate
from pretrainer.inference.config import EmbedOptions, PredictOptions
from pretrainer.inference.media_inputs import image_batch, read_media_batches
from pretrainer.inference.text_encoder import embed_texts, to_output_vectors
from pretrainer.model_io.sentence_settings import SentenceSettings, default_pooling
from pretrainer.models.model import sequence_batch
from pretrainer.nn.heads import pool
from pretrainer.objectives.base import concat_ids
from pretrainer.parallel.device import to_device
from pretrainer.tokenization.processor import Processor
from pretrainer.tokenization.tokenizer import Tokenizer


def _image_vectors(model: Any, batch: Any, pooling: str = "auto") -> Tensor:
    """Return each image's pooled vector, through the contrastive head if there is one."""
    arch = model.arch.second or model.arch
    rows = sequence_batch(batch)
    usual = arch.head.pooling if arch.head.labels or "clr" in arch.head.kinds else "mean"
    pooled = pool(model.encode(rows, second=True), rows, value_or(pooling, usual))  # type: ignore[arg-type]
    return model.heads["clr"].project(pooled, True) if "clr" in arch.head.kinds else pooled


@torch.no_grad()
def embed_images(
    model: Any, processor: Processor, corpora: Sequence[CorpusFiles], options: EmbedOptions
) -> tuple[list[str], np.ndarray]:
    """Return the name and the vector of each image in `corpora`."""
    names, vectors = [], []
    for batch_names, pixels in read_media_batches(corpora, processor):
        batch = image_batch(pixels, processor, model.device)
        pooled = _image_vectors(model, batch, options.pooling)
        names += batch_names
        vectors.append(to_output_vectors(pooled, options.normalize))
    return names, np.concatenate(vectors)


def _match_logits(model: Any, tokenizer: Tokenizer, batch: Any, text: str) -> Tensor:
    """Return ViLT's logit that `text` matches each image. ViLT reads the two together."""
    before, _, after = tokenizer.special_template
    room = model.arch.max_positions - len(before) - len(after)
    words = concat_ids(before, tokenizer.encode(text)[:room], after)
    num_placeholders = batch["inputs"].shape[1]
    row = {
        "inputs": concat_ids(words, [0] * num_placeholders),
        "segments": concat_ids(0 * words, [1] * num_placeholders),
    }
    texts = to_device(collate([row] * len(batch["inputs"])), model.device)
    return model(batch | texts, returns="logits")["sp"][:, 1]


@torch.no_grad()
def classify_images(
    model: Any, processor: Processor, corpora: Sequence[CorpusFiles], options: PredictOptions
) -> list[dict[str, Any]]:
    """Classify each image. CLIP and ViLT do so zero-shot, by a text for each label."""
    labels = options.labels or model.arch.head.labels
    predictions = []
    prompts = [options.template.replace("{}", label) for label in options.labels]
    if "clr" in model.heads:
        tokenizer = processor.input_tokenizer
        settings = SentenceSettings(default_pooling(model.arch))
        vectors = embed_texts(model, tokenizer, prompts, settings)
        texts = torch.from_numpy(vectors).to(model.device) * model.heads["clr"].logit_scale.exp()
    for names, pixels in read_media_batches(corpora, processor):
        batch = image_batch(pixels, processor, model.device)
        if "clr" in model.heads:
            logits = _image_vectors(model, batch) @ texts.T
        elif prompts:
            tokenizer = processor.input_tokenizer
            logits = torch.stack([_match_logits(model, tokenizer, batch, x) for x in prompts], 1)
        else:
            logits = model(batch, returns="logits")["cls"]
        probs, classes = logits.softmax(-1).topk(min(options.top_k, len(labels)))
        rows = (x.tolist() for x in (classes, probs, logits, logits.softmax(-1)))
        for name, ids, scores, all_logits, all_probs in zip(names, *rows, strict=True):
            top = [{"label": labels[i], "score": x} for i, x in zip(ids, scores, strict=True)]
            predictions.append(
                {"source": name, **top[0], "top": top, "logits": all_logits, "prob": all_probs}
            )
    return predictions
