"""Implements `pretrainer preview`: the first examples of a run, as the model gets them."""

from typing import Any, cast

import numpy as np

from pretrainer.core.config import value_or
from pretrainer.core.console import notice
from pretrainer.data.sampling.collate import SEQUENCES
from pretrainer.data.sampling.timeline import Timeline
from pretrainer.data.schemas import schema_of
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.parallel.comm import SINGLE_PROCESS
from pretrainer.parallel.config import ParallelConfig
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, prepare_data
from pretrainer.training.inputs.run_data import load_run_data
from pretrainer.training.run_dir.directory import RunDir

MAX_CHARACTER_BYTES = 4  # in UTF-8, and so in byte-level tokens


def _config_and_data(config: Config) -> tuple[Config, PreparedData, Timeline | None]:
    """Return the run's config with enough filled in to make examples, its data and timeline."""
    run_dir = RunDir(config.out) if config.out else None
    if run_dir and run_dir.checkpoints.steps():
        previous = run_dir.latest()
        assert previous.manifest is not None
        data = load_run_data(config, previous, SINGLE_PROCESS)
        manifest = previous.manifest
        return manifest.resumed_config(config, same_device=True), data, manifest.timeline
    data = prepare_data(config)
    # Without stages, the order of the examples does not depend on the batch size.
    is_lm_with_budget = config.objective.name == "lm" and config.train.budget
    may_add_noise = is_lm_with_budget and config.train.regularization == "auto"
    if config.data.seq_len != "auto" and not config.stages and not may_add_noise:
        train = config.train.replace(batch_size=1)
        return data.with_options(config).replace(train=train), data, None
    from pretrainer.training.planning.hardware import find_hardware
    from pretrainer.training.planning.resolve import plan_for_data

    config = config.replace(parallel=ParallelConfig())
    plan = plan_for_data(config, data, find_hardware(config.train))
    return plan.config, data, plan.timeline


def _pieces(tokenizer: Tokenizer, inputs: list[int], labels: list[int]) -> list[dict[str, Any]]:
    """Return each token's text. Byte-level tokens that share a character form one piece."""
    pieces = []
    start = 0
    for stop in range(1, len(inputs) + 1):
        context = max(0, start - 1)  # a token's leading space may depend on the one before
        before, text = (tokenizer.decode(inputs[context:end]) for end in (start, stop))
        if before.endswith("\ufffd"):
            before, text = "", tokenizer.decode(inputs[start:stop])
        if (
            text.endswith("\ufffd")
            and stop - start < 2 * MAX_CHARACTER_BYTES
            and stop < len(inputs)
        ):
            continue
        pieces.append(
            {
                "text": text[len(before) :],
                "tokens": stop - start,
                "scored": labels[stop - 1] != IGNORE,
                "special": inputs[stop - 1] in tokenizer.all_special_ids,
            }
        )
        start = stop
    return pieces


def _pieces_by_sequence(
    objective: Objective, example: dict[str, Any]
) -> dict[str, list[dict[str, Any]]]:
    """Return the pieces of each input sequence and, under a masked LM, of the masked tokens."""
    processor = objective.processor
    pieces = {}
    scored = "decoder_inputs" if "decoder_inputs" in example else "inputs"
    for name in filter(example.__contains__, SEQUENCES):
        labels = example.get({scored: "labels", "pair_inputs": "pair_labels"}.get(name, ""))
        tokenizer = processor.output_tokenizer if name == "decoder_inputs" else objective.tokenizer
        pieces[name] = _pieces(tokenizer, example[name], labels or [IGNORE] * len(example[name]))
    if "mlm" in objective.heads and "labels" in example:
        masked = [label for label in example["labels"] if label != IGNORE]
        pieces["targets"] = _pieces(objective.tokenizer, masked, masked)
    return pieces


def preview(config: Config, count: int) -> dict[str, Any]:
    resolved, data, timeline = _config_and_data(config)
    if value_or(resolved.train.regularization, 0):
        notice("train.regularization replaces a few input tokens at random, but no labels.")
    sampler = data.batch_sampler(resolved)
    if timeline:
        sampler.follow(timeline)
    objective = sampler.objective
    data.check(objective)
    if note := objective.training_note():
        notice(f"{note}.")
    multimodal = None
    if schema_of(objective.layout).is_media:
        multimodal = cast(MultimodalObjective, objective)
    examples = []
    for position in range(count):
        arrays = sampler.example(position)
        example: dict[str, Any] = {
            key: np.asarray(values).tolist()
            for key, values in arrays.items()
            if key not in ("pixels", "frames")
        }
        texts = multimodal.text_part(example) if multimodal else example
        ids = texts.get("inputs", texts.get("decoder_inputs", []))
        details = {
            "source": data.train[sampler.source_of(position)].corpus_files.corpus.path,
            "text": objective.tokenizer.decode(ids) if len(ids) else "",
            "pieces": _pieces_by_sequence(objective, texts),
        }
        if multimodal:
            from pretrainer.media.images import to_data_url

            images = multimodal.display_images(arrays)
            details["pictures"] = {name: to_data_url(image) for name, image in images.items()}
        if objective.labels and "class" in example:
            details["label"] = objective.labels[example["class"]]
        examples.append(example | details)
    return {"examples": examples}
