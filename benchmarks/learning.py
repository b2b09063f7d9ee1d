"""What each objective learns in minutes with its defaults, beside what needs no model."""

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu

from pretrainer.data.sampling.collate import Example
from pretrainer.nn.config import IGNORE, PREDICTIONS
from pretrainer.objectives.base import Objective
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config

from common import DATA, machine, pretrainer, run, table

ENGLISH = ("english/train.txt", "english/valid.txt")
PAIRS = ("parallel/train.tsv", "parallel/valid.tsv")
LABELLED = ("tasks/sst2/train.tsv", "tasks/sst2/dev.tsv")
RUNS = {
    **dict.fromkeys(("lm", "bilm", "mlm", "bert", "albert", "t5", "bart", "gsg"), ENGLISH),
    **dict.fromkeys(("mt", "prefixlm"), PAIRS),
    **dict.fromkeys(("cls", "cls_mlm"), LABELLED),
}


def examples(objective: Objective, source: Any) -> list[Example]:
    """Every example once, with the noise that validation gives it."""
    return [objective.example(source, n, np.random.default_rng(n)) for n in range(len(source))]


def labels(rows: Sequence[Example], key: str) -> list[int]:
    return [x for row in rows for x in np.ravel(row[key]).tolist() if x != IGNORE]


def copied(row: Example, key: str, special: frozenset[int]) -> Iterator[int | None]:
    """Guess each label from the input alone, or None where there is nothing to copy.

    A masked model repeats what stands there. A decoder repeats what follows, in its source, the
    longest match of its last three tokens.
    """
    source = row["inputs"].tolist()
    if "decoder_inputs" not in row:
        yield from (None if x in special else x for x in row["inputs"][row[key] != IGNORE].tolist())
        return
    follows = {
        tuple(source[i - n : i]): source[i] for n in (1, 2, 3) for i in range(n, len(source))
    }
    written = row["decoder_inputs"].tolist()
    for stop in range(1, len(written) + 1):
        found = (follows.get(tuple(written[max(0, stop - n) : stop])) for n in (3, 2, 1))
        yield next((x for x in found if x is not None and x not in special), None)


def baselines(folder: Path) -> dict[str, tuple[float, str]]:
    """Return the best trivial figure for each metric, and its name."""
    config = load_config(folder)
    inputs = prepare_data(config)
    batches, found = inputs.batch_sampler(config), {}
    objective, processor = batches.objective, inputs.processor
    special_ids = processor.tokenizer.all_special_ids if processor.tokenizer else frozenset()
    seen = examples(objective, batches.sources[0])
    held_out = examples(objective, objective.validation_source(inputs.valid[0].main))
    predictions = {name: key for head in objective.heads for name, key in PREDICTIONS[head].items()}
    for name, key in predictions.items():
        end = f"_{name}" * (len(predictions) > 1)
        counts, wanted = Counter(labels(seen, key)), labels(held_out, key)
        ((commonest, _),) = counts.most_common(1)
        found[f"acc{end}"] = wanted.count(commonest) / len(wanted), "majority"
        if key == "class":
            continue
        total = counts.total() + processor.vocab_size
        found[f"loss{end}"] = (
            np.mean([math.log(total / (counts[x] + 1)) for x in wanted]),
            "unigram",
        )
        if name == "mlm" or objective.decoder:
            guesses = [x for row in held_out for x in copied(row, key, special_ids)]
            hits = np.equal([commonest if x is None else x for x in guesses], wanted)
            found[f"acc{end}"] = max(found[f"acc{end}"], (hits.mean(), "copying"))
    return found


def bleu(folder: Path, pairs: Path) -> tuple[float, float]:
    """Return the BLEU of the model's translations, and of the sources left as they are."""
    rows = [line.split("\t") for line in pairs.read_text(encoding="utf-8").splitlines()]
    sources, targets = map(list, zip(*rows, strict=True))
    options = ["--beams", 4, "--max-new-tokens", 60, "--batch-size", 32, "--json", "--"]
    written = run("-m", "pretrainer", "generate", folder, *options, *sources)["texts"]
    ours, copying = (sacrebleu.corpus_bleu(texts, [targets]).score for texts in (written, sources))
    return ours, copying


def measure(name: str, args: argparse.Namespace, folder: Path) -> dict[str, str]:
    train, valid = (args.data / path for path in RUNS[name])
    keys = [f"objective={name}", f"data.train={train}", f"data.valid={valid}", f"out={folder}"]
    budget = [] if RUNS[name] == LABELLED else [f"train.minutes={args.minutes}"]
    result = pretrainer("train", *keys, *budget, "validation.every=null")
    cells = [
        f"{metric} {result['valid'][metric]:.3f} ({what} {value:.3f})"
        for metric, (value, what) in sorted(baselines(folder).items(), reverse=True)
    ]
    if RUNS[name] == PAIRS:
        cells.insert(0, "BLEU {:.1f} (copying {:.1f})".format(*bleu(folder, valid)))
    row = {
        "objective": name,
        "parameters": f"{result['parameters'] / 1e6:.1f}M",
        "tokens": f"{result['tokens'] / 1e6:.1f}M",
        "seconds": f"{result['seconds']:.0f}",
        "validation (baseline)": ", ".join(cells),
    }
    print(*row.values(), sep="  ", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--objectives", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--minutes", type=float, default=2, help="classifiers take their epochs")
    args = parser.parse_args()
    machine()
    with tempfile.TemporaryDirectory() as scratch:
        table("Learning", [measure(name, args, Path(scratch, name)) for name in args.objectives])


if __name__ == "__main__":
    main()
