"""What skipping spikes gains on planted garbage, and how near healthy runs come to a skip."""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import pretrainer
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.training.skipped_steps import SkippedSteps

from common import DATA, table

COMMON = ["train.device=cpu", "train.precision=fp32", "train.compile=false", "data.workers=0"]
COMMON += ["validation.every=null", "model.layers=2", "model.heads=2"]
ENGLISH = [f"data.train={DATA}/english/train.txt", f"data.valid={DATA}/english/valid.txt"]
VOCAB_SIZE = 2048
PLANTED_RUN = [*ENGLISH, f"tokenizer.vocab_size={VOCAB_SIZE}", "model.width=64", "data.seq_len=64"]
PLANTED_RUN += ["train.batch_size=8", "train.steps=200", "checkpoint.export=false"]
OPTIMIZERS = {"Muon": [], "AdamW": ["optim.name=adamw"]}
RANDOM_STEPS = {30, 100, 101, 102, 103}
REPEATED_STEPS = {60, 150, 151, 152, 180}
PLANTED = RANDOM_STEPS | REPEATED_STEPS

HEALTHY_RUN = ["tokenizer.vocab_size=1024", "model.width=32", "data.seq_len=32"]
HEALTHY_RUN += ["train.batch_size=4", "train.steps=200"]
BOOKS, CHINESE = DATA / "english/valid.txt", DATA / "zh-tw/valid.txt"
TEXT = f"data.train={BOOKS}"
MIXED = [f"data.train=[{{path: {BOOKS}, weight: 0.99}}, {{path: {CHINESE}, weight: 0.01}}]"]
MIXED += ["tokenizer.vocab_size=2048"]
STAGES = "stages=[{until: 0.5, weights: [1, 0]}, {weights: [0, 1], batch_size: 2, seq_len: 16}]"
CHATS = ["data.seq_len=192", "data.long_records=truncate", "train.batch_size=2"]
SENTIMENT = f"data.train={DATA}/tasks/sst2/dev.tsv"
CAPTIONS = [f"data.train={DATA}/images/emoji-captions/test.parquet", "train.batch_size=8"]
HEALTHY = {
    "lm": [TEXT],
    "lm, batch of 32": [TEXT, "train.batch_size=32", "train.steps=100"],
    "lm, batch of 1": [TEXT, "train.batch_size=1"],
    "lm, AdamW": [TEXT, "optim.name=adamw", "model.family=llama"],
    "lm, not shuffled": [TEXT, "data.shuffle=false"],
    "lm, 1% Chinese, batch of 2": [*MIXED, "train.batch_size=2"],
    "lm, English and then Chinese": [*MIXED, STAGES],
    "mlm": [TEXT, "objective=mlm"],
    "t5": [TEXT, "objective=t5"],
    "sft, batch of 2": ["objective=sft", f"data.train={DATA}/tasks/instruct/train.jsonl", *CHATS],
    "dpo, batch of 2": ["objective=dpo", "data.train={folder}/preferences.jsonl", *CHATS],
    "clip": ["objective=clip", *CAPTIONS],
    "classifier": ["objective=classifier", SENTIMENT, "train.batch_size=16", "train.steps=300"],
}


def train(*keys: str) -> tuple[dict[str, Any], set[int]]:
    """Train in a temporary folder, and return the result and the steps that were skipped."""
    with tempfile.TemporaryDirectory() as folder:
        result = pretrainer.train(None, f"out={folder}/run", *COMMON, *keys)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return result, {line["step"] for line in map(json.loads, lines) if line.get("skipped")}


@contextmanager
def garbage_batches() -> Iterator[None]:
    """Replace the batches of the planted steps by random tokens, or by one repeated token."""
    load = BatchSampler.load

    def load_garbage(sampler: BatchSampler, step: int, *args: Any, **options: Any) -> Any:
        batches = load(sampler, step, *args, **options)
        rng = np.random.default_rng([sampler.seed, step])
        for batch in batches if step in PLANTED else ():
            rows, length = batch["inputs"].shape
            tokens = rng.integers(VOCAB_SIZE, size=(rows, length + 1))
            if step in REPEATED_STEPS:
                tokens[:] = tokens[0, 0]
            batch["inputs"][:], batch["labels"][:] = tokens[:, :-1], tokens[:, 1:]
        return batches

    with patch.object(BatchSampler, "load", load_garbage):
        yield


def planted(seeds: list[int]) -> None:
    rows = []
    for name, keys in OPTIMIZERS.items():
        losses: dict[str, list[float]] = {"clean": [], "garbage, skipping": [], "garbage, off": []}
        caught = false_skips = 0
        for seed in seeds:
            run = [*PLANTED_RUN, *keys, f"train.seed={seed}"]
            clean, skipped_in_clean = train(*run)
            with garbage_batches():
                guarded, skipped = train(*run)
                unguarded, _ = train(*run, "optim.spike_threshold=null")
            for values, result in zip(losses.values(), (clean, guarded, unguarded), strict=True):
                values.append(result["valid"]["loss"])
            caught += len(skipped & PLANTED)
            false_skips += len(skipped - PLANTED) + len(skipped_in_clean)
        row = {arm: " / ".join(f"{x:.3f}" for x in values) for arm, values in losses.items()}
        row |= {"caught": f"{caught} of {len(PLANTED) * len(seeds)}", "false skips": false_skips}
        rows.append({"optimizer": name, **row})
    table(f"Held-out loss for each seed, with {len(PLANTED)} garbage batches in 200 steps", rows)


@contextmanager
def recorded_scores() -> Iterator[list[tuple[float, ...]]]:
    """Yield a list that gets every step's scores, which a run logs only for a skipped step."""
    record, scores = SkippedSteps.record, []

    def record_scores(skipped_steps: SkippedSteps, values: dict[str, float]) -> Any:
        scores.append((values["loss_spike"], values["grad_norm_spike"], values["lasting_rise"]))
        return record(skipped_steps, values)

    with patch.object(SkippedSteps, "record", record_scores):
        yield scores


def write_preferences(path: Path) -> None:
    """Write pairs that prefer an instruction's own answer to the previous instruction's."""
    lines = (DATA / "tasks/instruct/train.jsonl").read_text(encoding="utf-8").splitlines()
    tasks = [x for x in map(json.loads, lines) if len(x["instruction"] + x["output"]) < 250]
    pairs = (
        {"prompt": task["instruction"], "chosen": task["output"], "rejected": other["output"]}
        for other, task in pairwise(tasks)
        if task["output"] != other["output"]
    )
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs), encoding="utf-8")


def healthy(seeds: list[int], names: list[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_preferences(Path(folder, "preferences.jsonl"))
        for name in names:
            keys = [key.replace("{folder}", folder) for key in HEALTHY[name]]
            if name != "classifier":  # a task needs its export
                keys.append("checkpoint.export=false")
            with recorded_scores() as scores:
                skipped = [train(*HEALTHY_RUN, *keys, f"train.seed={x}")[1] for x in seeds]
            loss_scores, norm_scores, warnings = zip(*scores, strict=True)
            rows.append(
                {
                    "run": name,
                    "steps": len(scores),
                    "skipped": sum(map(len, skipped)),
                    "warnings": int(sum(warnings)),
                    "highest loss score": f"{max(loss_scores):.2f}",
                    "highest norm score": f"{max(norm_scores):.2f}",
                }
            )
    table("Healthy runs. A step is skipped above a score of 1", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["planted", "healthy"], help="the default is both")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12])
    parser.add_argument("--runs", nargs="+", choices=HEALTHY, default=list(HEALTHY), metavar="NAME")
    arguments = parser.parse_args()
    logging.getLogger("pretrainer").setLevel(logging.ERROR)
    if arguments.part != "healthy":
        planted(arguments.seeds)
    if arguments.part != "planted":
        healthy(arguments.seeds, arguments.runs)
