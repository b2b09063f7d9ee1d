"""Reads a model folder's settings for preprocessing images or audio."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json
from pretrainer.core.objects import is_reference
from pretrainer.media.preprocessor_config import PREPROCESSOR, read_settings
from pretrainer.models.architecture import Architecture
from pretrainer.tokenization.processor import CODEBOOK, IMAGE_WEIGHTS, ImageTokenizer, Processor

PROCESSOR_CONFIG = "processor_config.json"  # where transformers 5 keeps a processor's settings


def _read_processor_config(folder: Path) -> dict[str, Any] | None:
    nested = read_json(folder / PROCESSOR_CONFIG) if (folder / PROCESSOR_CONFIG).is_file() else {}
    if settings := nested.get("image_processor") or nested.get("feature_extractor"):
        return settings
    return read_json(folder / PREPROCESSOR) if (folder / PREPROCESSOR).is_file() else None


def with_preprocessing(
    processor: Processor, arch: Architecture, folder: Path, name: str
) -> Processor:
    """Add the folder's image or audio settings, and any image tokenizer, to `processor`."""
    has_vqgan = (folder / CODEBOOK).is_file()
    if arch.modality == "text" and not has_vqgan:
        return processor
    settings = _read_processor_config(folder)
    if settings is None or (has_vqgan and not (folder / IMAGE_WEIGHTS).is_file()):
        fix = "Copy that file into it."
        if is_reference(name):
            fix = "Load the model from a folder that has that file."
        raise UserError(
            f"{name} has no {PREPROCESSOR if settings is None else IMAGE_WEIGHTS}, so its inputs "
            f"cannot be made as they were in training. {fix}"
        )
    image, audio = read_settings(settings, arch.image_patches, arch.family)
    speech = arch.embedding.speech
    if audio and (not speech or audio.bins != speech.bins):
        raise UserError(f"{name}: {PREPROCESSOR} does not match config.json. Restore it.")
    image_tokenizer = ImageTokenizer.read(folder) if has_vqgan else None
    return replace(
        processor, image_config=image, audio_config=audio, image_tokenizer=image_tokenizer
    )
