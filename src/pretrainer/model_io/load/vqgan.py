"""Loads an image tokenizer, from a taming-transformers checkpoint or from an exported model."""

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import StoredTensors
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import user_path
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.pickled import Unpickled, untag
from pretrainer.tokenization.image.vqgan import WEIGHT_PREFIXES, Vqgan
from pretrainer.tokenization.processor import ImageTokenizer

INNER = "first_stage_model."  # the VQGAN's prefix in a checkpoint of a Transformer over VQ tokens


def _read_weights(name: str) -> dict[str, Tensor]:
    """Read the VQGAN's own weights from a safetensors file or a pickle, in float32."""
    if (path := user_path(name)).suffix == ".safetensors":
        stored = StoredTensors([path])
        keys = {key.removeprefix("state_dict/"): key for key in stored}
        read = stored.__getitem__
    else:
        pickled = Unpickled(path)
        content = untag(pickled.value)
        content = content.get("state_dict", content) if isinstance(content, dict) else {}
        keys = {
            str(key): entry["$tensor"]
            for key, entry in content.items()
            if isinstance(entry, dict) and "$tensor" in entry
        }
        read = pickled.tensor
    keys = {key.removeprefix(INNER): keys[key] for key in keys if key.startswith(INNER)} or keys
    return {key: read(keys[key]).float() for key in keys if key.startswith(WEIGHT_PREFIXES)}


class _TrackedWeights(dict[str, Tensor]):
    """A state dict that records which weights have not been read."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__(weights)
        self.unused = set(weights)

    def __getitem__(self, name: str) -> Tensor:
        self.unused.discard(name)
        return super().__getitem__(name)


def _load_vqgan(name: str) -> Vqgan:
    """Load a VQGAN, and check that encoding and decoding an image uses every weight."""
    try:
        weights = _TrackedWeights(_read_weights(name))
        vqgan = Vqgan(weights)
        vqgan.weights = weights
        blank = torch.zeros(1, *[2 * vqgan.patch_size] * 2, vqgan.channels, dtype=torch.uint8)
        decoded = vqgan.decode(vqgan.encode(blank))
        fault = f"it has the unexpected {min(weights.unused)}" if weights.unused else None
        fault = fault or (
            "its decoder gives another size" if decoded.shape != blank.shape else None
        )
    except KeyError as error:
        fault = f"it lacks {error.args[0]}"
    except (RuntimeError, ZeroDivisionError) as error:
        fault = first_line(error)
    if fault:
        raise UserError(f"{name} is no VQGAN of taming-transformers: {fault}. Name one that is.")
    return vqgan


def load_image_tokenizer(name: str) -> ImageTokenizer:
    """Load the image tokenizer from a checkpoint file or a model."""
    try:
        if user_path(name).is_file():
            return ImageTokenizer.from_vqgan(_load_vqgan(name))
        processor = find_model(name, False).processor()
        if processor is None or processor.image_tokenizer is None:
            raise UserError(
                f"{name} has no image tokenizer. Name a .ckpt file, or a model with one."
            )
        return processor.image_tokenizer
    except UserError as error:
        raise UserError(f"image_tokenizer.path: {error}") from None
