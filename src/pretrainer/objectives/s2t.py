"""Transcribing speech with an encoder-decoder (Wang et al., 2020)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section, Whole
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.media.config import FRAMES_PER_SECOND, STRIDE, AudioFeatureConfig
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.base import concat_ids
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.tokenization.tokenizer import Tokenizer


def with_frames(batch: Arrays, recordings: Sequence[np.ndarray]) -> Arrays:
    """Add the frames that the batch's `inputs` stand for."""
    size = len(recordings), STRIDE * batch["inputs"].shape[1], recordings[0].shape[1]
    frames = np.zeros(size, np.float32)
    for row, values in zip(frames, recordings, strict=True):
        row[: len(values)] = values
    return batch | {"frames": frames, "frames.lengths": np.array(list(map(len, recordings)))}


def places_of(frames: np.ndarray) -> np.ndarray:
    return np.zeros(-(-len(frames) // STRIDE), np.int64)


class Transcription(MultimodalObjective):
    class Options(Section):
        label_smoothing: float = Field(default=0.1, ge=0, lt=0.5)
        """The probability that the other tokens share."""
        frequency_masks: Whole = 2
        """Bands of bins that SpecAugment fills."""
        frequency_mask_bins: Whole = 27
        """Each is narrower than this."""
        time_masks: Whole = 2
        """Bands of frames that SpecAugment fills."""
        time_mask_frames: Whole = 100
        """Each is shorter than this."""
        time_mask_share: float = Field(default=0.2, ge=0, le=1)
        """Each is also shorter than this share of the recording."""

    layout = "transcribed"
    modality = "speech"
    decoder = True
    longest_text = 1024
    family = "speech_to_text"
    mask = "fully_visible"
    epochs = 100
    dropout = 0.1

    @classmethod
    def roles(cls) -> list[str]:
        return sorted([*super().roles(), "decoder_start"])

    @classmethod
    def fitted(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """Speech2Text gives the pad token no position, so its decoder starts from another."""
        tokenizer = tokenizer.framed()
        if tokenizer.decoder_opening[0] != tokenizer.special.get("pad"):
            return tokenizer
        return tokenizer.with_settings(decoder_start_token=tokenizer.token(tokenizer.end_id or 0))

    def widths(self) -> dict[str, int]:
        corpora = [*self.data.corpora("train"), *self.data.corpora("valid")]
        seconds = max((corpus.max_seconds for corpus in corpora), default=self.data.max_seconds)
        return {
            "inputs": int(seconds * FRAMES_PER_SECOND / STRIDE) + 1,
            "decoder_inputs": self.seq_len,
        }

    def needs(self, name: str) -> ModelRequirements:
        """Speech2Text takes the id 1 for padding, whatever its config says."""
        sounds = self.tokenizer.medium
        assert isinstance(sounds, AudioFeatureConfig)
        written = {*self.tokenizer.decoder_opening, *self.frame.after, self.tokenizer.unknown_id}
        spare = 1 in self.tokenizer.reserved - written
        unequal = None if spare else "a token other than padding at the id 1"
        return replace(super().needs(name), bins=sounds.bins, export_blocker=unequal)

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        from pretrainer.media.audio import with_bands_hidden

        (item, text, _), options = source[index], self.options
        frames = source.records.derived[item]
        if source.training:
            longest = min(options.time_mask_frames, int(options.time_mask_share * len(frames)))
            bands = (
                (options.time_masks, longest),
                (options.frequency_masks, options.frequency_mask_bins),
            )
            frames = with_bands_hidden(frames, bands, rng)
        # A text that is cut gets no closing token, which would teach a false end.
        row = concat_ids(self.tokenizer.decoder_opening, text, self.frame.after)[: self.seq_len + 1]
        return {
            "inputs": places_of(frames),
            "frames": frames,
            "decoder_inputs": row[:-1],
            "labels": row[1:],
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        rest = [{key: x for key, x in example.items() if key != "frames"} for example in examples]
        return with_frames(
            super().collate(rest, fixed), [example["frames"] for example in examples]
        )

    def text_of(self, example: Example) -> dict[str, Any]:
        return {key: example[key] for key in ("decoder_inputs", "labels")}

    def pictures_of(self, example: Example) -> dict[str, np.ndarray]:
        from pretrainer.media.audio import spectrogram

        return {"spectrogram": spectrogram(example["frames"])}
