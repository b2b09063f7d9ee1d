"""Runs an image or speech model and its `transformers` equivalent on the same random inputs."""

from typing import Any

import torch
from torch import Tensor

from pretrainer.media.config import STRIDE
from pretrainer.models.architecture import Architecture
from pretrainer.models.model import sequence_batch

TEXT_LENGTH, FRAMES = 12, 45
Probe = tuple[dict[str, Tensor], dict[str, Tensor]]  # the native batch, and the HF kwargs


def _random_text(arch: Architecture, config: Any, generator: torch.Generator) -> Tensor:
    """Return two random texts that end with EOS, and hold no other EOS or Speech2Text padding."""
    shape = 2, min(TEXT_LENGTH, arch.max_positions)
    end = getattr(getattr(config, "text_config", None), "eos_token_id", 2)
    end = arch.vocab_size - 1 if end == 2 else end
    ids = torch.randint(2, arch.vocab_size - 1, shape, generator=generator)
    ids[ids == end] = arch.vocab_size - 1
    ids[:, -1] = end
    return ids


def _speech_probe(arch: Architecture, config: Any, generator: torch.Generator) -> Probe:
    assert arch.embedding.speech is not None
    frames = torch.randn(2, FRAMES, arch.embedding.speech.bins, generator=generator)
    batch = {"inputs": torch.zeros(2, -(-FRAMES // STRIDE), dtype=torch.long), "frames": frames}
    batch |= {"frames.lengths": torch.tensor([FRAMES] * 2)}
    text = _random_text(arch, config, generator)
    return batch | {"decoder_inputs": text}, {"input_features": frames, "decoder_input_ids": text}


def _image_probe(arch: Architecture, config: Any, head: Any, generator: torch.Generator) -> Probe:
    patches = arch.image_patches
    assert patches is not None
    pixels = torch.randn(2, *patches.size, patches.channels, generator=generator)
    patch_ids = torch.zeros(2, 1 + patches.count, dtype=torch.long)
    batch = {"inputs": patch_ids, "pixels": pixels}
    kwargs = {"pixel_values": pixels.movedim(-1, 1)}
    if arch.embedding.patch_mask and head == "mlm":
        patch_ids[:, 1::3] = 1
        kwargs["bool_masked_pos"] = patch_ids[:, 1:].bool()
    if arch.vocab_size:
        kwargs["input_ids"] = text = _random_text(arch, config, generator)
        if arch.dual:
            batch |= {"inputs": text, "pair_inputs": patch_ids}
    if arch.modality == "text with images":
        batch["inputs"] = torch.cat([text, patch_ids], dim=1)
        batch["segments"] = torch.cat([torch.zeros_like(text), patch_ids + 1], dim=1)
    return batch, kwargs


def multimodal_outputs(model: Any, reference: Any, head: Any) -> tuple[Tensor, Tensor]:
    """Return the logits of `head` from both models, or the first hidden state if it is None."""
    arch = model.arch
    generator = torch.Generator().manual_seed(0)
    if arch.embedding.speech:
        batch, kwargs = _speech_probe(arch, reference.config, generator)
    else:
        batch, kwargs = _image_probe(arch, reference.config, head, generator)
    with torch.random.fork_rng(devices=[]):  # ViLT shuffles its patches
        outputs = reference.eval()(**kwargs, return_dict=True)
    batch = {key: tensor.to(model.device) for key, tensor in batch.items()}
    if head is None:
        first = outputs.pooler_output if arch.mean_first else outputs.last_hidden_state[:, 0]
        return model.encode(sequence_batch(batch))[:, 0].cpu(), first
    logits = model(batch, returns="logits")[head]
    if head == "clr":
        vectors, scale = logits
        similarities = scale * vectors[:, 0] @ vectors[:, 1].T
        hf_vectors = torch.stack([outputs.text_embeds, outputs.image_embeds], dim=1)
        actual = torch.cat([vectors.flatten(), similarities.flatten() / 100])
        expected = torch.cat([hf_vectors.flatten(), outputs.logits_per_text.flatten() / 100])
        return actual.cpu(), expected
    if head == "sp" or (arch.modality == "images" and head == "mlm"):
        return logits[:, 1:].cpu(), outputs.logits  # the HF class omits the first entry
    return logits[:, : outputs.logits.shape[1]].cpu(), outputs.logits
