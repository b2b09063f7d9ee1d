"""Checks that `transformers` reads a model's config and computes its logits as Pretrainer does.

Both import and export must pass these checks before they report success.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import read_json
from pretrainer.model_io.generation_config import GENERATION_CONFIG
from pretrainer.model_io.mapping.hf_config import class_name, find_misread_key, hf_config_errors
from pretrainer.model_io.parity.experts import ties_broken_alike, weights_in_memory
from pretrainer.model_io.parity.layerwise import layerwise_hf_model, load_blocks_on_demand
from pretrainer.model_io.parity.multimodal import multimodal_outputs
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.hf_wrapper.model import (
    build_config,
    hf_model_kind,
    model_class,
    quiet_transformers,
)
from pretrainer.models.hf_wrapper.sanitize import sanitize_config
from pretrainer.models.model import sequence_batch

PROBE_LENGTH = 64
MAX_PROBED_WINDOW = 256
TOLERANCE = 1e-3  # relative to the largest logit; rounding errors are a hundred times smaller


def _probe_batch(arch: Architecture, pad: int | None) -> dict[str, Tensor]:
    """Return two random sequences, the second one padded, that exceed any short window."""
    attention = arch.attention
    length = PROBE_LENGTH
    if attention.local_layers:
        length += attention.local_distance
    if attention.sliding_window and attention.sliding_window <= MAX_PROBED_WINDOW:
        length += attention.sliding_window
    length = min(length, arch.max_positions)
    generator = torch.Generator().manual_seed(0)
    inputs, decoder_inputs = torch.randint(arch.vocab_size, (2, 2, length), generator=generator)
    if pad is not None:
        inputs[inputs == pad] = (pad + 1) % arch.vocab_size  # RoBERTa gives it no position
        inputs[1, length // 2 + 1 :] = pad % arch.vocab_size
    batch = {"inputs": inputs, "inputs.lengths": torch.tensor([length, length // 2 + 1])}
    if arch.embedding.segments > 1:
        batch["segments"] = (torch.arange(length) > length // 3).long().expand(2, length)
    return batch | ({"decoder_inputs": decoder_inputs} if arch.decoder_layers else {})


def _load_hf_config(arch: Architecture, folder: Path) -> Any:
    """Load a config.json in `transformers`, and check that its defaults agree with Pretrainer's."""
    path = folder / "config.json"
    stored = read_json(path)
    with hf_config_errors(path):
        if arch.hf_model:
            return build_config(stored)
        import transformers

        config = getattr(transformers, class_name(arch)).config_class.from_dict(
            sanitize_config(stored)
        )
    if key := find_misread_key(arch, stored, config.to_dict()):
        raise PretrainerError(
            f"{path}: Pretrainer and transformers take different values for {key}. State it there."
        )
    return config


def check_configs(arch: Architecture, folder: Path) -> Any:
    """Check that `transformers` accepts an export's configs, and return the model config."""
    from transformers import GenerationConfig

    if (folder / GENERATION_CONFIG).is_file():
        with hf_config_errors(Path(GENERATION_CONFIG)):
            GenerationConfig.from_pretrained(folder)
    return _load_hf_config(arch, folder)


def _load_reference(
    arch: Architecture, head: Any, folder: Path, weights: Mapping[str, Tensor] | None
) -> Any:
    """Load the folder as the HF class that has `head`."""
    import transformers

    if arch.hf_model:
        hf_class = model_class(arch.family, hf_model_kind(arch))
        return hf_class.from_pretrained(folder, use_safetensors=True, dtype=torch.float32)
    name = HF_FAMILIES[arch.family].heads[head].class_name if head else class_name(arch)
    hf_class = getattr(transformers, name)
    weights = weights or FolderWeights(folder, name)
    config = _load_hf_config(arch, folder)
    if arch.moe.num_experts:
        config._experts_implementation = "eager"  # the grouped one takes only some widths
    if arch.modality == "text":
        return layerwise_hf_model(hf_class, config, weights_in_memory(arch, weights))
    with torch.random.fork_rng(devices=[]):  # these classes rename their weights as they load
        return hf_class.from_pretrained(
            None, config=config, state_dict=dict(weights), dtype=torch.float32
        )


def _outputs(model: Any, reference: Any, head: Any) -> tuple[Tensor, Tensor]:
    """Return the logits of `head` from both models, or the hidden states if `head` is None."""
    if (arch := model.arch).modality != "text":
        return multimodal_outputs(model, reference, head)
    if head == "cls" and getattr(reference.config, "pad_token_id", None) is None:
        reference.config.pad_token_id = 0  # a causal classifier finds a text's end by this
    batch = _probe_batch(arch, getattr(reference.config, "pad_token_id", None))
    real: Any = sequence_batch(batch).token_mask
    names = {
        "inputs": "input_ids",
        "segments": "token_type_ids",
        "decoder_inputs": "decoder_input_ids",
    }
    kwargs = {names[key]: batch[key] for key in batch.keys() & names.keys()}
    kwargs["attention_mask"] = real.long()
    if head == "choice":
        kwargs = {key: tensor[:, None] for key, tensor in kwargs.items()}
    outputs = reference.eval()(**kwargs, return_dict=True)
    batch = {key: tensor.to(model.device) for key, tensor in batch.items()}
    actual = model(batch, returns="logits")[head] if head else model.encode(sequence_batch(batch))
    actual = actual.cpu()
    if head == "span":
        expected = torch.stack([outputs.start_logits, outputs.end_logits], -1)
    else:  # by name where possible, since a load-balancing loss would come first
        name = {None: "last_hidden_state", "sp": ""}.get(head, "logits")
        expected = outputs[name] if name in outputs else outputs[int(head == "sp")]
    return (actual[real], expected[real]) if actual.ndim == 3 else (actual, expected)


@torch.no_grad()
def check_logits(
    model: ModelBase,
    folder: Path,
    name: str,
    weights: Mapping[str, Tensor] | None = None,
    read: WeightReader | None = None,
) -> float:
    """Compare `model` with `folder` in plain `transformers`, and return the largest difference.

    Raise if it exceeds `TOLERANCE`. With `weights`, only the config is read from the folder, so
    `transformers` never opens a pickle. With `read`, `model` is a meta model, and text models run
    block by block on both sides.
    """
    if read and model.arch.modality != "text":
        model = build_with_weights(model.arch, read)
    elif read:
        model = load_blocks_on_demand(build_on_meta(model.arch), lambda _, names: names[0], read)
    largest = 0.0
    for head in model.arch.head.kinds or [None]:
        with quiet_transformers(), model.evaluating():
            reference = _load_reference(model.arch, head, folder, weights)
            with ties_broken_alike(model, reference):
                actual, expected = _outputs(model, reference, head)
            del reference  # before the next head's is loaded
        difference = (actual - expected).abs().max().item()
        if not difference <= TOLERANCE * max(1.0, expected.abs().max().item()):
            raise PretrainerError(
                f"The logits of {name} differ by {difference:.3g} between Pretrainer and "
                "transformers. Its weights are not finite, or its config has an option that is "
                "not supported."
            )
        largest = max(largest, difference)
    return largest
