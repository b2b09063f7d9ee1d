"""Anyone's image tokenizer: a checkpoint of taming-transformers, or that of a model of ours."""

import torch
from torch import Tensor

from pretrainer.checkpoint.tensors import StoredTensors
from pretrainer.core.errors import UserError, first_line
from pretrainer.core.files import user_path
from pretrainer.data.media.image_tokenizer import as_files
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.pickled import Unpickled, plain
from pretrainer.tokenization.image.vqgan import PARTS, Vqgan
from pretrainer.tokenization.tokenizer import CODEBOOK, IMAGE_WEIGHTS

INNER = "first_stage_model."  # in the checkpoint of a Transformer over the codes


def _weights(name: str) -> dict[str, Tensor]:
    if (path := user_path(name)).suffix == ".safetensors":
        stored = StoredTensors([path])
        keys, read = {key.removeprefix("state_dict/"): key for key in stored}, stored.__getitem__
    else:
        content = plain((pickled := Unpickled(path)).value)
        content = content.get("state_dict", content) if isinstance(content, dict) else {}
        tensors = {k: x for k, x in content.items() if isinstance(x, dict) and "$tensor" in x}
        keys, read = {str(k): x["$tensor"] for k, x in tensors.items()}, pickled.tensor
    inner = {key.removeprefix(INNER): x for key, x in keys.items() if key.startswith(INNER)}
    return {key: read(x).float() for key, x in (inner or keys).items() if key.startswith(PARTS)}


class _Watched(dict[str, Tensor]):
    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__(weights)
        self.unused = set(weights)

    def __getitem__(self, name: str) -> Tensor:
        self.unused.discard(name)
        return super().__getitem__(name)


def _checked(name: str) -> Vqgan:
    """Take an image there and back, which must use every weight."""
    try:
        vqgan = Vqgan(weights := _Watched(_weights(name)))
        vqgan.weights = weights
        blank = torch.zeros(1, *[2 * vqgan.patch_size] * 2, vqgan.channels, dtype=torch.uint8)
        back = vqgan.decode(vqgan.encode(blank))
        fault = f"it has the unexpected {min(weights.unused)}" if weights.unused else None
        fault = fault or ("its decoder gives another size" if back.shape != blank.shape else None)
    except KeyError as error:
        fault = f"it lacks {error.args[0]}"
    except (RuntimeError, ZeroDivisionError) as error:
        fault = first_line(error)
    if fault:
        raise UserError(f"{name} is no VQGAN of taming-transformers: {fault}. Name one that is.")
    return vqgan


def load_image_tokenizer(name: str) -> dict[str, bytes]:
    try:
        if user_path(name).is_file():
            return as_files(_checked(name))
        tokenizer = find_model(name, False).tokenizer()
        if tokenizer is None or tokenizer.codebook is None:
            raise UserError(
                f"{name} has no image tokenizer. Name a .ckpt file, or a model with one."
            )
        return {file: tokenizer.files[file] for file in (IMAGE_WEIGHTS, CODEBOOK)}
    except UserError as error:
        raise UserError(f"image_tokenizer.path: {error}") from None
