"""The `Processor`: everything that turns text, images and audio into a model's inputs."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pretrainer.core.errors import UserError
from pretrainer.core.files import parse_versioned, write_files
from pretrainer.media.config import AudioFeatureConfig, Codebook, ImageProcessorConfig, Patches
from pretrainer.media.preprocessor_config import (
    PREPROCESSOR,
    read_settings,
    write_audio_settings,
    write_image_settings,
)
from pretrainer.tokenization.tokenizer import Tokenizer, empty_tokenizer, read_tokenizer_folder

if TYPE_CHECKING:
    from pretrainer.tokenization.image.vqgan import Vqgan

TARGET_FOLDER = "target/"  # the subfolder for the decoder's tokenizer, if that is a separate one
IMAGE_WEIGHTS = "image_tokenizer.safetensors"
CODEBOOK, CODEBOOK_VERSION = "image_tokenizer.json", 1
MEDIA_FILES = (PREPROCESSOR, IMAGE_WEIGHTS, CODEBOOK)


class ImageTokenizer:
    """A VQGAN as it is stored: a file of weights, and a file that describes its codebook."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = {name: files[name] for name in (IMAGE_WEIGHTS, CODEBOOK)}

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls({name: (folder / name).read_bytes() for name in (IMAGE_WEIGHTS, CODEBOOK)})

    @classmethod
    def from_vqgan(cls, vqgan: "Vqgan") -> Self:
        from safetensors.torch import save

        weights = save({name: x.detach().cpu().contiguous() for name, x in vqgan.weights.items()})
        codebook = Codebook(
            size=len(vqgan.codebook),
            patch_size=vqgan.patch_size,
            channels=vqgan.channels,
            digest=hashlib.sha256(weights).hexdigest(),
        )
        header = {"format": "pretrainer-codebook", "version": CODEBOOK_VERSION}
        description = json.dumps(header | codebook.model_dump(), indent=2)
        return cls({IMAGE_WEIGHTS: weights, CODEBOOK: description.encode()})

    @cached_property
    def codebook(self) -> Codebook:
        fields = parse_versioned(self.files[CODEBOOK], CODEBOOK, "codebook", CODEBOOK_VERSION)
        return Codebook.parse(fields, f"{CODEBOOK}: ")


@dataclass(frozen=True)
class Processor:
    """Holds a model's tokenizers and its image or audio settings, like a `transformers` processor.

    A part that the model does not use is None. The parts are saved together, in every checkpoint
    and every export.
    """

    tokenizer: Tokenizer | None = None
    target_tokenizer: Tokenizer | None = None  # for a decoder with a vocabulary of its own
    image_config: ImageProcessorConfig | None = None
    audio_config: AudioFeatureConfig | None = None
    image_tokenizer: ImageTokenizer | None = None

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Rebuild a processor from the value of its `files` property."""
        source_files, target_files = {}, {}
        for name, content in files.items():
            if name.startswith(TARGET_FOLDER):
                target_files[name.removeprefix(TARGET_FOLDER)] = content
            elif name not in MEDIA_FILES:
                source_files[name] = content
        tokenizer = Tokenizer(source_files)
        image_config = audio_config = None
        if PREPROCESSOR in files:
            image_config, audio_config = read_settings(json.loads(files[PREPROCESSOR]))
        return cls(
            tokenizer if tokenizer.size else None,
            Tokenizer(target_files) if target_files else None,
            image_config,
            audio_config,
            ImageTokenizer(files) if CODEBOOK in files else None,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Load a processor from a folder that holds only the files that `save` wrote."""
        return read_tokenizer_folder(folder, cls.from_files)

    def save(self, folder: Path) -> None:
        write_files(self.files, folder)

    @property
    def files(self) -> dict[str, bytes]:
        """The contents of all files, by relative path. No tokenizer is stored as an empty one."""
        files = dict((self.tokenizer or empty_tokenizer()).files)
        if self.target_tokenizer:
            files |= {TARGET_FOLDER + name: x for name, x in self.target_tokenizer.files.items()}
        return files | self.media_files

    @property
    def media_files(self) -> dict[str, bytes]:
        """The files of the image or audio settings, and of the image tokenizer."""
        if self.image_config:
            settings = write_image_settings(self.image_config)
        elif self.audio_config:
            settings = write_audio_settings(self.audio_config)
        else:
            return {}
        files = {PREPROCESSOR: json.dumps(settings, indent=2).encode()}
        return files | self.image_tokenizer.files if self.image_tokenizer else files

    # Text

    @property
    def input_tokenizer(self) -> Tokenizer:
        """The `tokenizer`, for code that runs only on models that read text."""
        assert self.tokenizer is not None
        return self.tokenizer

    @property
    def output_tokenizer(self) -> Tokenizer:
        """The tokenizer of the text that the model writes: the target's, if there is one."""
        return self.target_tokenizer or self.input_tokenizer

    @property
    def vocab_size(self) -> int:
        """The size of the input vocabulary, or 0 if the model reads no text."""
        return self.tokenizer.size if self.tokenizer else 0

    @property
    def output_vocab_size(self) -> int:
        return self.target_tokenizer.size if self.target_tokenizer else self.vocab_size

    @property
    def fingerprints(self) -> tuple[str, str]:
        """The fingerprints of the input and the output tokenizer, for cache keys."""
        source = self.tokenizer or empty_tokenizer()
        return source.fingerprint, (self.target_tokenizer or source).fingerprint

    @property
    def config_ids(self) -> dict[str, int | None]:
        """The `bos_token_id`, `eos_token_id` and `pad_token_id` for a model's config.json."""
        bos = eos = pad = None
        if tokenizer := self.tokenizer:
            bos, eos, pad = tokenizer.start_id, tokenizer.end_id, tokenizer.special_ids.get("pad")
        return {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": pad}

    def require_text(
        self, roles: Sequence[str], objective: str, key: str = "tokenizer"
    ) -> Tokenizer:
        """Return the tokenizer, or raise a UserError unless it has a token for each of `roles`."""
        if not self.vocab_size:
            raise UserError(
                f"{key}.kind: {objective} reads text, and virtual has no tokens for it."
            )
        self.input_tokenizer.require(roles, objective, key)
        return self.input_tokenizer

    def with_special_token_parsing(self) -> Self:
        """Return a copy whose tokenizers parse special tokens in the text."""
        target = self.target_tokenizer
        return replace(
            self,
            tokenizer=self.input_tokenizer.with_special_token_parsing(),
            target_tokenizer=target and target.with_special_token_parsing(),
        )

    # Images and audio

    @property
    def has_media(self) -> bool:
        return bool(self.image_config or self.audio_config)

    @property
    def patches(self) -> Patches:
        """The image and patch sizes, for code that runs only on models that read images."""
        assert self.image_config is not None
        return self.image_config.patches

    @property
    def codebook_size(self) -> int:
        """The number of distinct VQ tokens, or 0 if there is no image tokenizer."""
        return self.image_tokenizer.codebook.size if self.image_tokenizer else 0

    def load_vqgan(self, device: Any = "cpu") -> "Vqgan":
        """Load the image tokenizer's weights onto `device`."""
        from safetensors.torch import load

        from pretrainer.tokenization.image.vqgan import Vqgan

        assert self.image_tokenizer is not None
        weights = load(self.image_tokenizer.files[IMAGE_WEIGHTS])
        return Vqgan({name: weight.to(device) for name, weight in weights.items()})
