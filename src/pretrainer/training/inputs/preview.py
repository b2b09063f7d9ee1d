"""The first examples of a run, as the model gets them."""

from typing import Any

import numpy as np

from pretrainer.data.sampling.collate import SEQUENCES
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.objectives.common.multimodal import MultimodalObjective
from pretrainer.parallel.config import ParallelConfig
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.inputs.corpora import PreparedData, prepare_data
from pretrainer.training.preflight import resumed_inputs
from pretrainer.training.run_dir.directory import RunDir

LONGEST_CHARACTER = 4  # in byte-level tokens


def _resolve(config: Config) -> tuple[Config, PreparedData]:
    folder = RunDir(config.out) if config.out else None
    if folder and folder.checkpoints.steps():
        record, step = folder.inspect()
        assert record is not None
        return record.continued(config, True), resumed_inputs(config, folder, record, step)
    inputs = prepare_data(config)
    if config.data.seq_len != "auto":  # the order of examples does not depend on the batch
        return inputs.with_options(config).replace(train=config.train.replace(batch_size=1)), inputs
    from pretrainer.training.planning.resolve import find_hardware, make_plan

    config = config.replace(parallel=ParallelConfig())
    return make_plan(config, inputs, find_hardware(config)).config, inputs


def _pieces(tokenizer: Tokenizer, inputs: list[int], labels: list[int]) -> list[dict[str, Any]]:
    """Return each token's text; the tokens that share one character form one piece."""
    pieces, start = [], 0
    for stop in range(1, len(inputs) + 1):
        context = max(0, start - 1)  # a token's leading space may depend on the one before
        before, text = (tokenizer.decode(inputs[context:end]) for end in (start, stop))
        if before.endswith("\ufffd"):
            before, text = "", tokenizer.decode(inputs[start:stop])
        if text.endswith("\ufffd") and stop - start < 2 * LONGEST_CHARACTER and stop < len(inputs):
            continue
        pieces.append(
            {
                "text": text[len(before) :],
                "tokens": stop - start,
                "scored": labels[stop - 1] != IGNORE,
                "special": inputs[stop - 1] in tokenizer.reserved,
            }
        )
        start = stop
    return pieces


def _rows(objective: Objective, example: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Return the pieces of each sequence and, where the input hides them, of the targets."""
    tokenizer, rows = objective.tokenizer, {}
    scored = "decoder_inputs" if "decoder_inputs" in example else "inputs"
    for name in filter(example.__contains__, SEQUENCES):
        labels = example.get({scored: "labels", "pair_inputs": "pair_labels"}.get(name, ""))
        side = tokenizer.target if name == "decoder_inputs" else tokenizer
        rows[name] = _pieces(side, example[name], labels or [IGNORE] * len(example[name]))
    if "mlm" in objective.heads and "labels" in example:
        hidden = [label for label in example["labels"] if label != IGNORE]
        rows["targets"] = _pieces(tokenizer, hidden, hidden)
    return rows


def preview(config: Config, count: int) -> dict[str, Any]:
    resolved, inputs = _resolve(config)
    batches, examples = inputs.batches(resolved), []
    inputs.check(objective := batches.objective)
    for position in range(count):
        whole = batches.example(position)
        example = {
            k: np.asarray(x).tolist() for k, x in whole.items() if k not in ("pixels", "frames")
        }
        texts = (
            objective.text_of(example) if isinstance(objective, MultimodalObjective) else example
        )
        about = {
            "source": inputs.train[batches.order(position)[0]].located.corpus.path,
            "text": inputs.tokenizer.decode(texts.get("inputs", texts.get("decoder_inputs", []))),
            "pieces": _rows(objective, texts),
        }
        if isinstance(objective, MultimodalObjective):
            from pretrainer.media.images import as_url

            about["pictures"] = {
                name: as_url(x) for name, x in objective.pictures_of(whole).items()
            }
        if objective.labels and "class" in example:
            about["label"] = objective.labels[example["class"]]
        examples.append(example | about)
    return {"examples": examples}
