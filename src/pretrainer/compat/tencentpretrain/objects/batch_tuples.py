"""Collates Pretrainer's examples into TencentPretrain's batches: tuples of padded tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.multimodal import pixel_normalization
from pretrainer.objectives.s2t import STRIDE
from pretrainer.tokenization.processor import Processor

Examples = Sequence[Example]
BatchTuple = tuple[Any, ...]


def _pad(rows: Sequence[Any], length: int, fill: int = 0) -> Tensor:
    padded = np.full((len(rows), length), fill, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row[:length]
    return torch.from_numpy(padded)


def _labels(examples: Examples, length: int, name: str = "labels", fill: int = 0) -> Tensor:
    """Pad the labels, with TencentPretrain's 0 in place of -100 at positions outside the loss."""
    return _pad([np.where(x[name] == IGNORE, 0, x[name]) for x in examples], length, fill)


def _segments(example: Example) -> np.ndarray:
    """Return TencentPretrain's segment ids, which start at 1 because 0 marks padding."""
    return 1 + example.get("segments", np.zeros_like(example["inputs"]))


def _classes(examples: Examples) -> Tensor:
    return torch.tensor([max(0, int(example["class"])) for example in examples])


class TupleCollator:
    """Has one collate method for each data processor, under that processor's name."""

    def __init__(self, settings: Settings, pad_id: int, processor: Processor) -> None:
        self.settings = settings
        self.pad_id = pad_id
        self.processor = processor
        self.length = settings.seq_length

    def _text(self, examples: Examples) -> tuple[Tensor, Tensor]:
        inputs = _pad([example["inputs"] for example in examples], self.length, self.pad_id)
        return inputs, _pad(list(map(_segments, examples)), self.length)

    def _causal(self, examples: Examples, name: str, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, targets and segments. TencentPretrain's inputs include the end token."""
        rows = [concat_ids(x[name], x["labels"][-1:]) for x in examples]
        inputs = _pad(rows, length, self.pad_id)
        targets = _pad([row[1:] for row in rows], length, self.pad_id)
        return inputs, targets, _pad(list(map(np.ones_like, rows)), length)

    def _seq2seq(
        self, examples: Examples, source: Tensor, segments: Tensor, length: int
    ) -> BatchTuple:
        length = max(length, *(len(example["labels"]) for example in examples))
        inputs, targets, target_segments = self._causal(examples, "decoder_inputs", length)
        return source, targets, segments, inputs, target_segments

    def _pixels(self, examples: Examples) -> Tensor:
        pixels = np.stack([example["pixels"] for example in examples]).astype(np.float32)
        assert self.processor.image_config is not None
        scale, shift = pixel_normalization(self.processor.image_config).values()
        normalize = "normalize" in self.settings.image_preprocess
        values = pixels * scale + shift if normalize else pixels / 255
        return torch.from_numpy(values).permute(0, 3, 1, 2).contiguous()

    def _patch_segments(self, examples: Examples) -> Tensor:
        return torch.ones(len(examples), 1 + self.processor.patches.count, dtype=torch.long)

    def mlm(self, examples: Examples) -> BatchTuple:
        inputs, segments = self._text(examples)
        classes = [_classes(examples)] if "class" in examples[0] else []
        return inputs, _labels(examples, self.length), *classes, segments

    bert = albert = cls_mlm = mlm

    def cls(self, examples: Examples) -> BatchTuple:
        inputs, segments = self._text(examples)
        return inputs, _classes(examples), segments

    def lm(self, examples: Examples) -> BatchTuple:
        return self._causal(examples, "inputs", self.length)

    llm_pretrain = lm

    def llm_sft(self, examples: Examples) -> BatchTuple:
        inputs, targets, _ = self._causal(examples, "inputs", self.length - 1)
        segments = [np.where(x["labels"] == IGNORE, 1, 2) for x in examples]
        return inputs, targets, _pad(segments, self.length - 1)

    def prefixlm(self, examples: Examples) -> BatchTuple:
        segments = _pad([concat_ids(_segments(x), [2]) for x in examples], self.length)
        return self.lm(examples)[0], _labels(examples, self.length, fill=self.pad_id), segments

    def bilm(self, examples: Examples) -> BatchTuple:
        inputs, segments = self._text(examples)
        forward = _labels(examples, self.length, "labels", self.pad_id)
        backward = _labels(examples, self.length, "backward_labels", self.pad_id)
        return inputs, forward, backward, segments

    def mt(self, examples: Examples) -> BatchTuple:
        return self._seq2seq(examples, *self._text(examples), self.settings.tgt_seq_length)

    def gsg(self, examples: Examples) -> BatchTuple:
        return self._seq2seq(examples, *self._text(examples), self.settings.tgt_seq_length - 1)

    def bart(self, examples: Examples) -> BatchTuple:
        return self._seq2seq(examples, *self._text(examples), self.length - 1)

    def t5(self, examples: Examples) -> BatchTuple:
        length = 1 + max(len(example["labels"]) for example in examples)
        return self._seq2seq(examples, *self._text(examples), length)

    def s2t(self, examples: Examples) -> BatchTuple:
        positions = max(len(example["inputs"]) for example in examples)
        frames = torch.zeros(len(examples), STRIDE * positions, examples[0]["frames"].shape[1])
        for row, example in zip(frames, examples, strict=True):
            row[: len(example["frames"])] = torch.tensor(example["frames"])
        segments = _pad(list(map(_segments, examples)), positions)
        return self._seq2seq(examples, frames, segments, self.length - 1)

    def vit(self, examples: Examples) -> BatchTuple:
        return self._pixels(examples), _classes(examples), self._patch_segments(examples)

    def beit(self, examples: Examples) -> BatchTuple:
        segments = self._patch_segments(examples)
        masked = [np.flatnonzero(example["inputs"]).tolist() for example in examples]
        return self._pixels(examples), _labels(examples, segments.shape[1]), segments, masked

    def clip(self, examples: Examples) -> BatchTuple:
        inputs, segments = self._text(examples)
        return inputs, self._pixels(examples), segments, self._patch_segments(examples)

    def vilt(self, examples: Examples) -> BatchTuple:
        texts = [
            {key: x[key][x["segments"] == 0] for key in ("inputs", "labels")} for x in examples
        ]
        inputs, segments = self._text(texts)
        segments = torch.cat([segments, 2 * self._patch_segments(examples)], dim=1)
        labels = _labels(texts, segments.shape[1])
        return inputs, self._pixels(examples), labels, _classes(examples), segments

    def dalle(self, examples: Examples) -> BatchTuple:
        """Collate texts and VQ tokens. TencentPretrain pads after the image, not after the text."""
        image_length = self.processor.patches.count
        rows, segments = [], []
        for example in examples:
            ids = concat_ids(example["inputs"], example["labels"][-1:])
            text, image = ids[:-image_length], ids[-image_length:]
            text = text[text != self.pad_id]
            rows.append(concat_ids(text, image, text[-1:]))
            segments.append([1] * len(text) + [2] * image_length)
        length = self.length + image_length
        inputs = _pad([row[:-1] for row in rows], length, self.pad_id)
        targets = _pad([row[1:] for row in rows], length, self.pad_id)
        return inputs, targets, _pad(segments, length)
