"""Trains with nanochat's own scripts for some seconds, and prints one JSON object.

Its environment needs `rustbpe`, `tiktoken`, `psutil` and `wandb`. nanochat's loader keeps only the
start of a long document and does not shuffle, so it is given the text in shuffled pieces that each
fill a row. Its model is scored on every token of the validation text, in rows of the same kind.
"""

import argparse
import json
import math
import os
import random
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

LENGTH = 256
UNTIMED_STEPS = 11  # nanochat's clock leaves them out, since they compile
PROBE_STEPS = 50
TOKENIZER_PIECE = 5000  # characters; nanochat trains its tokenizer on at most 10,000 of each
RATES = {"embedding": 0.3, "unembedding": 0.008, "matrix": 0.02}  # nanochat's defaults


def script(name: str, **options: object) -> dict[str, Any]:
    """Run one of nanochat's scripts in this process, and return its variables."""
    sys.argv = [name, *(f"--{key.replace('_', '-')}={value}" for key, value in options.items())]
    return runpy.run_module(f"scripts.{name}")


def write_shards(documents: list[str], home: Path) -> None:
    """The last shard is for nanochat's own validation, which is turned off."""
    folder = home / "base_data_climbmix"
    folder.mkdir(parents=True, exist_ok=True)
    for number, texts in enumerate([documents, documents[:1]]):
        pq.write_table(pa.table({"text": texts}), folder / f"{number}.parquet", row_group_size=1024)


def rows_of(text: str, tokenizer: Any) -> list[list[int]]:
    ids = tokenizer.encode(text)
    return [ids[start : start + LENGTH] for start in range(0, len(ids), LENGTH)]


@torch.no_grad()
def bits_per_byte(model: torch.nn.Module, tokenizer: Any, text: str) -> float:
    nats = 0.0
    for row in rows_of(text, tokenizer):
        ids = torch.tensor([[tokenizer.get_bos_token_id(), *row]])
        if len(row) > 1:
            nats += model(ids[:, :-1], ids[:, 1:], loss_reduction="sum").item()
    return nats / math.log(2) / len(text.encode())


def train(args: argparse.Namespace) -> dict[str, Any]:
    text = (args.corpus / "train.txt").read_text(encoding="utf-8")
    starts = range(0, len(text), TOKENIZER_PIECE)
    write_shards([text[start : start + TOKENIZER_PIECE] for start in starts], args.home)
    tokenizer = script("tok_train", vocab_size=args.vocab_size)["tokenizer"]
    pieces = [tokenizer.decode(row) for row in rows_of(text, tokenizer)]
    random.Random(args.seed).shuffle(pieces)
    write_shards(pieces, args.home)

    options = {"depth": args.layers, "aspect_ratio": args.width // args.layers}
    options |= {"head_dim": 32 if args.width < 128 else 64, "window_pattern": "L"}
    options |= {"max_seq_len": LENGTH, "device_batch_size": args.batch_size}
    options |= {"total_batch_size": args.batch_size * LENGTH}
    options |= {f"{name}_lr": args.rate_factor * rate for name, rate in RATES.items()}
    options |= dict.fromkeys(("eval_every", "core_metric_every", "sample_every"), -1)

    def timed(steps: int) -> tuple[dict[str, Any], float]:
        variables = script("base_train", num_iterations=steps, **options)
        return variables, variables["total_training_time"] / (steps - UNTIMED_STEPS)

    steps = round(args.seconds / timed(PROBE_STEPS)[1])
    variables, step_seconds = timed(steps)
    valid = (args.corpus / "valid.txt").read_text(encoding="utf-8")
    return {
        "score": bits_per_byte(variables["orig_model"].eval(), tokenizer, valid),
        "seconds": steps * step_seconds,
        "tokens": steps * args.batch_size * LENGTH,
        "size": {"layers": args.layers, "width": variables["model_config"].n_embd},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "corpus", "home"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    for name in ("layers", "width", "vocab-size", "batch-size", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("seconds", "rate-factor"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--dtype", required=True)
    args = parser.parse_args()
    os.environ |= {"NANOCHAT_BASE_DIR": str(args.home), "NANOCHAT_DTYPE": args.dtype}
    sys.path.insert(0, str(args.source))
    with redirect_stdout(sys.stderr):
        result = train(args)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
