"""Our outputs and those of `transformers`, for a model of images or speech."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.media.config import STRIDE
from pretrainer.models.architecture import Architecture
from pretrainer.models.model import sequence_batch

TEXT_LENGTH, FRAMES = 12, 45
Probe = tuple[dict[str, Tensor], dict[str, Tensor]]  # our batch, and their arguments


def _text(arch: Architecture, config: Any, generator: torch.Generator) -> Tensor:
    """Two rows, with the closing token last and nowhere else, and without Speech2Text's padding."""
    size = 2, min(TEXT_LENGTH, arch.max_positions)
    end = getattr(getattr(config, "text_config", None), "eos_token_id", 2)
    end = arch.vocab_size - 1 if end == 2 else end
    ids = torch.randint(2, arch.vocab_size - 1, size, generator=generator)
    ids[ids == end] = arch.vocab_size - 1
    ids[:, -1] = end
    return ids


def _speech(arch: Architecture, config: Any, generator: torch.Generator) -> Probe:
    assert arch.embedding.speech is not None
    frames = torch.randn(2, FRAMES, arch.embedding.speech.bins, generator=generator)
    ours = {"inputs": torch.zeros(2, -(-FRAMES // STRIDE), dtype=torch.long), "frames": frames}
    ours |= {"frames.lengths": torch.tensor([FRAMES] * 2)}
    text = _text(arch, config, generator)
    return ours | {"decoder_inputs": text}, {"input_features": frames, "decoder_input_ids": text}


def _images(arch: Architecture, config: Any, head: Any, generator: torch.Generator) -> Probe:
    patches = arch.image_patches
    assert patches is not None
    pixels = torch.randn(2, *patches.size, patches.channels, generator=generator)
    places = torch.zeros(2, 1 + patches.count, dtype=torch.long)
    ours, theirs = {"inputs": places, "pixels": pixels}, {"pixel_values": pixels.movedim(-1, 1)}
    if arch.embedding.patch_mask and head == "mlm":
        places[:, 1::3] = 1
        theirs["bool_masked_pos"] = places[:, 1:].bool()
    if arch.vocab_size:
        theirs["input_ids"] = text = _text(arch, config, generator)
        ours |= {"inputs": text, "pair_inputs": places} if arch.dual else {}
    if arch.modality == "text with images":
        ours["inputs"] = torch.cat([text, places], dim=1)
        ours["segments"] = torch.cat([0 * text, places + 1], dim=1)
    return ours, theirs


def media_outputs(model: Any, theirs: Any, head: Any) -> tuple[Tensor, Tensor]:
    """Return our logits of `head` and theirs; without a head, the first position's state."""
    arch, generator = model.arch, torch.Generator().manual_seed(0)
    if arch.embedding.speech:
        batch, given = _speech(arch, theirs.config, generator)
    else:
        batch, given = _images(arch, theirs.config, head, generator)
    with torch.random.fork_rng(devices=[]):  # ViLT shuffles its patches
        outputs = theirs.eval()(**given, return_dict=True)
    batch = {key: tensor.to(model.device) for key, tensor in batch.items()}
    if head is None:
        first = outputs.pooler_output if arch.mean_first else outputs.last_hidden_state[:, 0]
        return model.encode(sequence_batch(batch))[:, 0].cpu(), first
    ours = model(batch, returns="logits")[head]
    if head == "clr":
        vectors, scale = ours
        found = [vectors.flatten(), (scale * vectors[:, 0] @ vectors[:, 1].T).flatten() / 100]
        expected = torch.stack([outputs.text_embeds, outputs.image_embeds], dim=1)
        return torch.cat(found).cpu(), torch.cat(
            [expected.flatten(), outputs.logits_per_text.flatten() / 100]
        )
    if head == "sp" or (arch.modality == "images" and head == "mlm"):
        return ours[:, 1:].cpu(), outputs.logits  # theirs has nothing for the first
    return ours[:, : outputs.logits.shape[1]].cpu(), outputs.logits
