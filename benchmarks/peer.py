"""The peer: a Llama trained by the `transformers` Trainer. Prints one JSON object.

It reads the same documents with the same tokenizer as our side, packed into full windows, so it
pads nothing. The clock covers whole steps (loading, clipping and logging included). The first
steps hold the compilation, so they are charged at the rate of the others.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from common import wait_for_turn

UNTIMED_STEPS = 2


class Windows(torch.utils.data.Dataset):
    def __init__(self, tokens: np.ndarray, seq_len: int) -> None:
        self.rows = tokens[: len(tokens) // seq_len * seq_len].reshape(-1, seq_len)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        row = torch.from_numpy(self.rows[index].astype(np.int64))
        return {"input_ids": row, "labels": row}


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[float] = []
        self._since = time.perf_counter()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps.append(time.perf_counter() - self._since)
        wait_for_turn()
        self._since = time.perf_counter()


def tokenize(corpus: Path, tokenizer_folder: Path) -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    end = tokenizer.token_to_id("<|endoftext|>")
    documents = corpus.read_text(encoding="utf-8").strip().split("\n\n")
    encoded = (tokenizer.encode(text, add_special_tokens=False).ids for text in documents)
    return np.concatenate([np.array([end, *ids], dtype=np.int32) for ids in encoded])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True)
    parser.add_argument("--save", type=Path)
    for name in ("steps", "batch-size", "seq-len", "vocab-size"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name, size in (("layers", 4), ("width", 256), ("heads", 4), ("ffn-width", 768)):
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse()
    data = Windows(tokenize(args.corpus, args.tokenizer), args.seq_len)
    torch.manual_seed(0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=args.vocab_size,
            num_hidden_layers=args.layers,
            hidden_size=args.width,
            num_attention_heads=args.heads,
            intermediate_size=args.ffn_width,
            max_position_embeddings=args.seq_len,
            tie_word_embeddings=False,
            use_cache=False,
        )
    )
    clock, loading = Clock(), time.process_time()  # imports and tokenizing, on one core
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        settings = TrainingArguments(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.lr,
            warmup_steps=max(1, args.steps // 10),
            lr_scheduler_type="cosine",
            bf16=args.bf16,
            torch_compile=args.compile,
            use_cpu=not torch.cuda.is_available(),
            dataloader_drop_last=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model=model, args=settings, train_dataset=data, callbacks=[clock]).train()
        if args.save:
            model.save_pretrained(args.save)
    per_step = float(np.mean(clock.steps[UNTIMED_STEPS:]))
    result = {
        "seconds": per_step * args.steps,
        "tokens_per_second": args.batch_size * args.seq_len / per_step,
        "startup_seconds": loading + sum(clock.steps) - per_step * args.steps,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
