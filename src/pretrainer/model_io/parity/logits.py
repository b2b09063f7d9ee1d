"""The checks of logits and configs that import and export pass before they report success."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pretrainer.core.errors import PretrainerError
from pretrainer.core.files import read_json
from pretrainer.model_io.generation_config import GENERATION
from pretrainer.model_io.mapping.hf_config import class_name, misread_field, refusing_config
from pretrainer.model_io.mapping.state_dict import todays_names
from pretrainer.model_io.parity.layerwise import by_blocks, their_model
from pretrainer.model_io.parity.multimodal import media_outputs
from pretrainer.model_io.weight_reader import FolderWeights
from pretrainer.models.architecture import Architecture
from pretrainer.models.base import ModelBase, WeightReader
from pretrainer.models.build import build_on_meta, build_with_weights
from pretrainer.models.families import HF_FAMILIES
from pretrainer.models.hf_wrapper.model import build_config, kind_of, model_class, quietly
from pretrainer.models.hf_wrapper.sanitize import usable
from pretrainer.models.model import sequence_batch

PROBE_LENGTH = 64
LONGEST_PROBED_WINDOW = 256
TOLERANCE = 1e-3  # of the largest logit; rounding alone stays a hundred times below


def _probe(arch: Architecture, pad: int | None) -> dict[str, Tensor]:
    """Two rows of random tokens, of which the second is padded."""
    length = PROBE_LENGTH + arch.attention.local_distance * bool(arch.attention.local_layers)
    length += (
        arch.attention.sliding_window
        if arch.attention.sliding_window and arch.attention.sliding_window <= LONGEST_PROBED_WINDOW
        else 0
    )
    size, generator = (2, min(length, arch.max_positions)), torch.Generator().manual_seed(0)
    inputs, written = torch.randint(arch.vocab_size, (2, *size), generator=generator)
    if pad is not None:
        inputs[inputs == pad] = (pad + 1) % arch.vocab_size  # RoBERTa gives it no position
        inputs[1, size[1] // 2 + 1 :] = pad % arch.vocab_size
    batch = {"inputs": inputs, "inputs.lengths": torch.tensor([size[1], size[1] // 2 + 1])}
    if arch.embedding.segments > 1:
        batch["segments"] = (torch.arange(size[1]) > size[1] // 3).long().expand(size)
    return batch | ({"decoder_inputs": written} if arch.decoder_layers else {})


def _their_config(arch: Architecture, folder: Path) -> Any:
    """Let `transformers` read a config.json, and require that it fills any gaps as we do."""
    stored = read_json(path := folder / "config.json")
    with refusing_config(path):
        if arch.hf_model:
            return build_config(stored)
        import transformers

        config = getattr(transformers, class_name(arch)).config_class.from_dict(usable(stored))
    if key := misread_field(arch, stored, config.to_dict()):
        raise PretrainerError(
            f"{path}: Pretrainer and transformers take different values for {key}. State it there."
        )
    return config


def check_configs(arch: Architecture, folder: Path) -> Any:
    """Require that `transformers` takes an export's configs, and return the model's."""
    from transformers import GenerationConfig

    if (folder / GENERATION).is_file():
        with refusing_config(Path(GENERATION)):
            GenerationConfig.from_pretrained(folder)
    return _their_config(arch, folder)


def _theirs(
    arch: Architecture, head: Any, folder: Path, weights: Mapping[str, Tensor] | None
) -> Any:
    import transformers

    if arch.hf_model:
        kind = model_class(arch.family, kind_of(arch))
        return kind.from_pretrained(folder, use_safetensors=True, dtype=torch.float32)
    name = HF_FAMILIES[arch.family].heads[head].class_name if head else class_name(arch)
    kind, weights = getattr(transformers, name), weights or FolderWeights(folder, name)
    config = _their_config(arch, folder)
    if arch.modality == "text":
        return their_model(kind, config, weights, todays_names(arch, weights))
    with torch.random.fork_rng(devices=[]):  # these classes rename their weights as they load
        return kind.from_pretrained(
            None, config=config, state_dict=dict(weights), dtype=torch.float32
        )


def _outputs(model: Any, theirs: Any, head: Any) -> tuple[Tensor, Tensor]:
    """Return our logits of `head` and theirs; without a head, the hidden states."""
    if (arch := model.arch).modality != "text":
        return media_outputs(model, theirs, head)
    if head == "cls" and getattr(theirs.config, "pad_token_id", None) is None:
        theirs.config.pad_token_id = 0  # by which a causal classifier finds the end of a row
    batch = _probe(arch, getattr(theirs.config, "pad_token_id", None))
    real: Any = sequence_batch(batch).real
    names = {
        "inputs": "input_ids",
        "segments": "token_type_ids",
        "decoder_inputs": "decoder_input_ids",
    }
    given = {names[key]: batch[key] for key in batch.keys() & names.keys()}
    given["attention_mask"] = real.long()
    given = {key: x[:, None] for key, x in given.items()} if head == "choice" else given
    outputs = theirs.eval()(**given, return_dict=True)
    batch = {key: tensor.to(model.device) for key, tensor in batch.items()}
    ours = (
        model(batch, returns="logits")[head] if head else model.encode(sequence_batch(batch))
    ).cpu()
    if head == "span":
        expected = torch.stack([outputs.start_logits, outputs.end_logits], -1)
    else:  # by name, since a loss that balances experts comes first
        name = {None: "last_hidden_state", "sp": ""}.get(head, "logits")
        expected = outputs[name] if name in outputs else outputs[int(head == "sp")]
    return (ours[real], expected[real]) if ours.ndim == 3 else (ours, expected)


@torch.no_grad()
def check_logits(
    model: ModelBase,
    folder: Path,
    name: str,
    weights: Mapping[str, Tensor] | None = None,
    read: WeightReader | None = None,
) -> float:
    """Load `folder` in plain `transformers`, and return the largest difference from `model`.

    Given `weights`, it reads only the config there, and so never opens a pickle. Given `read`,
    `model` is only an outline, and both sides run a block at a time.
    """
    if read and model.arch.modality != "text":
        model = build_with_weights(model.arch, read)
    elif read:
        model = by_blocks(build_on_meta(model.arch), lambda _, names: names[0], read)
    largest = 0.0
    for head in model.arch.head.kinds or [None]:
        with quietly(), model.evaluating():
            ours, expected = _outputs(model, _theirs(model.arch, head, folder, weights), head)
        difference = (ours - expected).abs().max().item()
        if not difference <= TOLERANCE * max(1.0, expected.abs().max().item()):
            raise PretrainerError(
                f"The logits of {name} differ by {difference:.3g} between Pretrainer and "
                "transformers. Its weights are not finite, or its config has an option that is "
                "not supported."
            )
        largest = max(largest, difference)
    return largest
