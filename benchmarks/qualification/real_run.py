"""Train from raw text with the command, kill it, resume it, and use the exported model."""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean
from typing import Any

from qualification.corpus import write_text
from qualification.worker import Job
from qualification.workloads import TINY_VOCAB_SIZE

OUT = Path("run")
TEXT = Path("raw.txt")
MAX_MINUTES = 5.0
MIN_MINUTES = 0.5
# Tokenizing, starting twice, compiling, saving, validating and exporting are outside the budget.
OVERHEAD_SECONDS = 190
MAX_LOSS_DIFFERENCE = (
    0.05  # of a repeated step, since a GPU's default kernels are not deterministic
)


def _prepare(job: Job) -> list[str]:
    """Write the text, and return the command. On a GPU, it leaves most settings at `auto`."""
    if job.device == "cpu":
        write_text(TEXT, words=20_000, distinct_words=200)
        keys = [f"tokenizer.vocab_size={TINY_VOCAB_SIZE}", "model.layers=2", "model.width=32"]
        keys += ["data.seq_len=32", "train.batch_size=8", "train.steps=200", "checkpoint.every=20"]
    else:
        write_text(TEXT, words=20_000_000, distinct_words=20_000)
        minutes = (job.seconds - job.elapsed - OVERHEAD_SECONDS) / 60
        minutes = round(min(max(minutes, MIN_MINUTES), MAX_MINUTES), 2)
        keys = ["tokenizer.vocab_size=16384", "model.size=124m", "data.seq_len=1024"]
        keys += [f"train.minutes={minutes}", "train.compile=true"]
        # A card that takes more than half a step a second saves before the run ends.
        keys += ["train.batch_size=128", f"checkpoint.every={round(30 * minutes)}"]
    job.record(keys=keys)
    keys = [f"data.train={TEXT}", "data.documents=line", f"train.device={job.device}", *keys]
    return [sys.executable, "-m", "pretrainer", "train", *keys, f"out={OUT}", "--json"]


def _step_lines() -> list[dict[str, Any]]:
    """Return the steps in metrics.jsonl, without a line that is still being written."""
    path = OUT / "metrics.jsonl"
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    lines = map(json.loads, text.split("\n")[:-1])
    return [line for line in lines if "loss" in line]


def _train_and_kill(command: list[str]) -> list[dict[str, Any]]:
    """Send SIGKILL once the run is past a checkpoint, and return the steps that it logged."""
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            folders = [x.name.removeprefix("step-") for x in OUT.glob("checkpoints/step-*")]
            saved = [int(name) for name in folders if name.isdecimal()]
            if saved and len(_step_lines()) > max(saved):
                process.kill()
                process.wait()
                return _step_lines()
            time.sleep(0.02)
    raise RuntimeError(f"The run ended with {process.returncode} before it could be killed.")


def _loss_in_transformers(folder: str, device: str) -> float:
    """Return the exported model's loss on the start of the corpus, without Pretrainer."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with TEXT.open(encoding="utf-8") as file:
        document = file.readline()
    tokens = AutoTokenizer.from_pretrained(folder)(document, return_tensors="pt").input_ids
    tokens = tokens[:, : 32 if device == "cpu" else 1024].to(device)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device)
    with torch.no_grad():
        return model(input_ids=tokens, labels=tokens).loss.item()


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def run(job: Job) -> None:
    command = _prepare(job)
    killed = _train_and_kill(command)
    job.record(killed_after_step=len(killed), seconds_to_kill=round(job.elapsed, 1))

    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout or "{}")
    _require(result.get("finished", False), f"The resumed run did not finish: {result}")
    lines, resumed_from = _step_lines(), result["resumed_from"]
    job.record(
        **{key: result[key] for key in ("steps", "tokens", "tokens_per_second", "parameters")},
        resumed_from=resumed_from,
        first_loss=lines[0]["loss"],
        valid_loss=result["valid"]["loss"],
        last_metrics=lines[-1],
    )
    _require(resumed_from > 0, "The run started again instead of resuming.")
    steps = [line["step"] for line in lines]
    _require(steps == list(range(1, result["steps"] + 1)), "A step is missing or logged twice.")
    _require(all(line["loss"] is not None for line in lines), "A loss is not finite.")

    repeated = zip(killed[resumed_from:], lines[resumed_from:], strict=False)
    differences = [abs(before["loss"] - after["loss"]) for before, after in repeated]
    job.record(repeated_steps=len(differences), max_loss_difference=max(differences, default=None))
    _require(
        not differences or differences[0] < MAX_LOSS_DIFFERENCE,
        "The first step after the resume has another loss than before the kill.",
    )

    exported_loss = _loss_in_transformers(result["model"], job.device)
    final_loss = mean(line["loss"] for line in lines[-10:])
    job.record(final_loss=final_loss, exported_loss=exported_loss)
    # A model that has learnt nothing scores about the first loss, the logarithm of the vocabulary.
    enough = 0.8 * lines[0]["loss"]
    _require(result["valid"]["loss"] < enough, "The validation loss hardly fell.")
    _require(exported_loss < enough, "The export is untrained.")
