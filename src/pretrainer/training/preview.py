"""The first examples of a run, as the model gets them."""

from typing import Any

from pretrainer.nn.config import IGNORE
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.training.config import Config
from pretrainer.training.folder import RunFolder
from pretrainer.training.inputs import Inputs, load_inputs
from pretrainer.training.start import resumed_inputs

LONGEST_CHARACTER = 4  # in byte-level tokens


def _resolve(config: Config) -> tuple[Config, Inputs]:
    folder = RunFolder(config.out) if config.out else None
    if folder and folder.checkpoints.steps():
        record, step = folder.inspect()
        assert record is not None
        return record.continued(config, True), resumed_inputs(config, folder, record, step)
    inputs = load_inputs(config)
    if config.data.seq_len != "auto":  # the order of examples does not depend on the batch
        return config.replace(train=config.train.replace(batch_size=1)), inputs
    from pretrainer.training.plan import find_hardware, make_plan

    return make_plan(config, inputs, find_hardware(config.train)).config, inputs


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
                "special": inputs[stop - 1] in tokenizer.special.values(),
            }
        )
        start = stop
    return pieces


def preview(config: Config, count: int) -> dict[str, Any]:
    resolved, inputs = _resolve(config)
    batches = inputs.batches(resolved)
    examples = []
    for position in range(count):
        shown = batches.objective.preview(batches.example(position))
        source = inputs.train[batches.order(position)[0]].located.corpus.path
        pieces = _pieces(inputs.tokenizer, shown["inputs"], shown["labels"])
        text = inputs.tokenizer.decode(shown["inputs"])
        examples.append({"source": source, "text": text, **shown, "pieces": pieces})
    return {"examples": examples}
