"""Reading what a model folder says about its images or its audio."""

from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json
from pretrainer.media.config import AudioFeatureConfig
from pretrainer.media.preprocessor_config import PREPROCESSOR, read_settings
from pretrainer.models.architecture import Architecture
from pretrainer.tokenization.tokenizer import CODEBOOK, IMAGE_WEIGHTS, Tokenizer

NESTED = "processor_config.json"  # where transformers 5 keeps the settings of a whole processor


def _settings(folder: Path) -> dict[str, Any] | None:
    nested = read_json(folder / NESTED) if (folder / NESTED).is_file() else {}
    if found := nested.get("image_processor") or nested.get("feature_extractor"):
        return found
    return read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).is_file() else None


def with_preprocessing(
    tokenizer: Tokenizer, arch: Architecture, folder: Path, name: str
) -> Tokenizer:
    coded = (folder / CODEBOOK).is_file()
    if arch.modality == "text" and not coded:
        return tokenizer
    if (settings := _settings(folder)) is None or (
        coded and not (folder / IMAGE_WEIGHTS).is_file()
    ):
        raise UserError(
            f"{name} has no {PREPROCESSOR if settings is None else IMAGE_WEIGHTS}, so its inputs "
            "cannot be made as they were in training. Copy that file into it."
        )
    medium = read_settings(settings, arch.image_patches, arch.family)
    if isinstance(medium, AudioFeatureConfig) and (
        not arch.embedding.speech or medium.bins != arch.embedding.speech.bins
    ):
        raise UserError(f"{name}: {PREPROCESSOR} does not match config.json. Restore it.")
    files = {file: (folder / file).read_bytes() for file in (CODEBOOK, IMAGE_WEIGHTS) if coded}
    return tokenizer.with_medium(medium, files)
