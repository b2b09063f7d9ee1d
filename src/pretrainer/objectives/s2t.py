"""Speech recognition with an encoder-decoder (Wang et al., 2020)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from pretrainer.core.config import Section, Whole
from pretrainer.data.sampling.collate import Arrays, Example
from pretrainer.media.config import FRAMES_PER_SECOND, STRIDE
from pretrainer.models.requirements import ModelRequirements
from pretrainer.objectives.base import concat_ids, without_keys
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.objectives.traits import Requirements
from pretrainer.tokenization.tokenizer import Tokenizer


def add_frames(batch: Arrays, features: Sequence[np.ndarray]) -> Arrays:
    """Add the padded audio frames for which the batch's `inputs` are placeholders."""
    shape = len(features), STRIDE * batch["inputs"].shape[1], features[0].shape[1]
    frames = np.zeros(shape, np.float32)
    for row, values in zip(frames, features, strict=True):
        row[: len(values)] = values
    return batch | {"frames": frames, "frames.lengths": np.array(list(map(len, features)))}


def placeholder_ids(frames: np.ndarray) -> np.ndarray:
    """Return one placeholder token id for each encoder position, after subsampling."""
    return np.zeros(-(-len(frames) // STRIDE), np.int64)


class Transcription(MultimodalObjective):
    class Options(Section):
        label_smoothing: float = Field(default=0.1, ge=0, lt=0.5)
        """The label smoothing."""
        frequency_masks: Whole = 2
        """The number of SpecAugment frequency masks."""
        frequency_mask_bins: Whole = 27
        """Each frequency mask covers fewer bins than this."""
        time_masks: Whole = 2
        """The number of SpecAugment time masks."""
        time_mask_frames: Whole = 100
        """Each time mask covers fewer frames than this."""
        time_mask_share: float = Field(default=0.2, ge=0, le=1)
        """Each time mask covers less than this fraction of the audio."""

    layout = "transcribed"
    requirements = Requirements(modality="speech")
    decoder = True
    max_auto_seq_len = 1024
    family = "speech_to_text"
    mask = "fully_visible"
    epochs = 100
    dropout = 0.1

    @classmethod
    def tokenizer_roles(cls) -> list[str]:
        return sorted([*super().tokenizer_roles(), "decoder_start"])

    @classmethod
    def adapt_tokenizer(cls, options: Any, tokenizer: Tokenizer) -> Tokenizer:
        """Start the decoder from EOS instead of padding, to which Speech2Text gives no position."""
        tokenizer = tokenizer.with_end_token()
        if tokenizer.decoder_start_ids[0] != tokenizer.special_ids.get("pad"):
            return tokenizer
        return tokenizer.with_settings(
            decoder_start_token=tokenizer.id_to_token(tokenizer.end_id or 0)
        )

    def max_lengths(self) -> dict[str, int]:
        corpora = [*self.data.corpora("train"), *self.data.corpora("valid")]
        seconds = max((corpus.max_seconds for corpus in corpora), default=self.data.max_seconds)
        return {
            "inputs": int(seconds * FRAMES_PER_SECOND / STRIDE) + 1,
            "decoder_inputs": self.seq_len,
        }

    def model_requirements(self, name: str) -> ModelRequirements:
        audio_config = self.processor.audio_config
        assert audio_config is not None
        # Speech2Text treats the id 1 as padding, whatever its config says.
        in_use = {
            *self.tokenizer.decoder_start_ids,
            *self.special_template.after,
            self.tokenizer.unknown_id,
        }
        id_1_is_unused = 1 in self.tokenizer.all_special_ids - in_use
        blocker = None if id_1_is_unused else "a token other than padding at the id 1"
        return replace(
            super().model_requirements(name), bins=audio_config.bins, export_blocker=blocker
        )

    def example(self, source: Any, index: int, rng: np.random.Generator) -> Example:
        from pretrainer.media.audio import spec_augment

        item, text, _ = source[index]
        options = self.options
        frames = source.dataset.features[item]
        if source.training:
            longest = min(options.time_mask_frames, int(options.time_mask_share * len(frames)))
            bands = (
                (options.time_masks, longest),
                (options.frequency_masks, options.frequency_mask_bins),
            )
            frames = spec_augment(frames, bands, rng)
        # A truncated text loses its EOS token, which would teach the model to stop early.
        row = concat_ids(self.tokenizer.decoder_start_ids, text, self.special_template.after)[
            : self.seq_len + 1
        ]
        return {
            "inputs": placeholder_ids(frames),
            "frames": frames,
            "decoder_inputs": row[:-1],
            "labels": row[1:],
        }

    def collate(self, examples: Sequence[Example], fixed: bool = False) -> Arrays:
        rest = [without_keys(example, "frames") for example in examples]
        return add_frames(super().collate(rest, fixed), [example["frames"] for example in examples])

    def text_part(self, example: Example) -> dict[str, Any]:
        return {key: example[key] for key in ("decoder_inputs", "labels")}

    def display_images(self, example: Example) -> dict[str, np.ndarray]:
        from pretrainer.media.audio import draw_spectrogram

        return {"spectrogram": draw_spectrogram(example["frames"])}
