"""Our examples as that tool's batches: tuples of padded tensors, with its segment ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.multimodal import normalization
from pretrainer.objectives.s2t import STRIDE

Examples = Sequence[Example]


def _padded(rows: Sequence[Any], width: int, filler: int = 0) -> Tensor:
    table = np.full((len(rows), width), filler, np.int64)
    for own, row in zip(table, rows, strict=True):
        own[: len(row)] = row[:width]
    return torch.from_numpy(table)


def _labels(examples: Examples, width: int, name: str = "labels", filler: int = 0) -> Tensor:
    """There, 0 marks what is not scored."""
    return _padded([np.where(x[name] == IGNORE, 0, x[name]) for x in examples], width, filler)


def _segments(example: Example) -> np.ndarray:
    return 1 + example.get("segments", np.zeros_like(example["inputs"]))


def _classes(examples: Examples) -> Tensor:
    return torch.tensor([max(0, int(example["class"])) for example in examples])


class Tuples:
    def __init__(self, settings: Settings, pad: int, medium: Any) -> None:
        self.settings, self.pad, self.medium, self.width = (
            settings,
            pad,
            medium,
            settings.seq_length,
        )

    def _text(self, examples: Examples) -> tuple[Tensor, Tensor]:
        inputs = _padded([example["inputs"] for example in examples], self.width, self.pad)
        return inputs, _padded(list(map(_segments, examples)), self.width)

    def _written(self, examples: Examples, name: str, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs, which there include the closing token, their targets and segments."""
        rows = [concat_ids(x[name], x["labels"][-1:]) for x in examples]
        inputs, targets = (_padded([row[n:] for row in rows], width, self.pad) for n in range(2))
        return inputs, targets, _padded(list(map(np.ones_like, rows)), width)

    def _pixels(self, examples: Examples) -> Tensor:
        pixels = np.stack([example["pixels"] for example in examples]).astype(np.float32)
        scale, shift = normalization(self.medium).values()
        values = (
            pixels * scale + shift
            if "normalize" in self.settings.image_preprocess
            else pixels / 255
        )
        return torch.from_numpy(values).permute(0, 3, 1, 2).contiguous()

    def _patches(self, examples: Examples) -> Tensor:
        return torch.ones(len(examples), 1 + self.medium.patches.count, dtype=torch.long)

    def mlm(self, examples: Examples) -> tuple[Any, ...]:
        inputs, segments = self._text(examples)
        classes = [_classes(examples)] if "class" in examples[0] else []
        return inputs, _labels(examples, self.width), *classes, segments

    bert = albert = cls_mlm = mlm

    def cls(self, examples: Examples) -> tuple[Any, ...]:
        inputs, segments = self._text(examples)
        return inputs, _classes(examples), segments

    def lm(self, examples: Examples) -> tuple[Any, ...]:
        return self._written(examples, "inputs", self.width)

    llm_pretrain = lm

    def llm_sft(self, examples: Examples) -> tuple[Any, ...]:
        inputs, targets, _ = self._written(examples, "inputs", self.width - 1)
        return (
            inputs,
            targets,
            _padded([1 + (x["labels"] != IGNORE) for x in examples], self.width - 1),
        )

    def prefixlm(self, examples: Examples) -> tuple[Any, ...]:
        segments = _padded([concat_ids(_segments(x), [2]) for x in examples], self.width)
        return self.lm(examples)[0], _labels(examples, self.width, filler=self.pad), segments

    def bilm(self, examples: Examples) -> tuple[Any, ...]:
        inputs, segments = self._text(examples)
        ways = (_labels(examples, self.width, x, self.pad) for x in ("labels", "backward_labels"))
        return inputs, *ways, segments

    def _decoded(
        self, examples: Examples, source: Tensor, segments: Tensor, width: int
    ) -> tuple[Any, ...]:
        width = max(width, *(len(example["labels"]) for example in examples))
        inputs, targets, real = self._written(examples, "decoder_inputs", width)
        return source, targets, segments, inputs, real

    def mt(self, examples: Examples) -> tuple[Any, ...]:
        return self._decoded(examples, *self._text(examples), self.settings.tgt_seq_length)

    def gsg(self, examples: Examples) -> tuple[Any, ...]:
        return self._decoded(examples, *self._text(examples), self.settings.tgt_seq_length - 1)

    def bart(self, examples: Examples) -> tuple[Any, ...]:
        return self._decoded(examples, *self._text(examples), self.width - 1)

    def t5(self, examples: Examples) -> tuple[Any, ...]:
        return self._decoded(
            examples, *self._text(examples), 1 + max(len(x["labels"]) for x in examples)
        )

    def s2t(self, examples: Examples) -> tuple[Any, ...]:
        places = max(len(example["inputs"]) for example in examples)
        frames = torch.zeros(len(examples), STRIDE * places, self.medium.bins)
        for row, example in zip(frames, examples, strict=True):
            row[: len(example["frames"])] = torch.tensor(example["frames"])
        return self._decoded(
            examples, frames, _padded(list(map(_segments, examples)), places), self.width - 1
        )

    def vit(self, examples: Examples) -> tuple[Any, ...]:
        return self._pixels(examples), _classes(examples), self._patches(examples)

    def beit(self, examples: Examples) -> tuple[Any, ...]:
        segments, masks = (
            self._patches(examples),
            [np.flatnonzero(x["inputs"]).tolist() for x in examples],
        )
        return self._pixels(examples), _labels(examples, segments.shape[1]), segments, masks

    def clip(self, examples: Examples) -> tuple[Any, ...]:
        inputs, segments = self._text(examples)
        return inputs, self._pixels(examples), segments, self._patches(examples)

    def vilt(self, examples: Examples) -> tuple[Any, ...]:
        texts = [
            {key: x[key][x["segments"] == 0] for key in ("inputs", "labels")} for x in examples
        ]
        inputs, segments = self._text(texts)
        segments = torch.cat([segments, 2 * self._patches(examples)], dim=1)
        return (
            inputs,
            self._pixels(examples),
            _labels(texts, segments.shape[1]),
            _classes(examples),
            segments,
        )

    def dalle(self, examples: Examples) -> tuple[Any, ...]:
        """There, the padding follows the codes, and is not inside the text."""
        count, rows, segments = self.medium.patches.count, [], []
        for example in examples:
            whole = concat_ids(example["inputs"], example["labels"][-1:])
            text = whole[:-count][whole[:-count] != self.pad]
            rows.append(concat_ids(text, whole[-count:], text[-1:]))
            segments.append([1] * len(text) + [2] * count)
        inputs, targets = (
            _padded([x[part] for x in rows], self.width + count, self.pad)
            for part in (slice(-1), slice(1, None))
        )
        return inputs, targets, _padded(segments, self.width + count)
