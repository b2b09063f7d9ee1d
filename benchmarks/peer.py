"""The peer: a model trained by the `transformers` Trainer. Prints one JSON object.

Given `--corpus`, it trains a Llama, GPT-2, BERT or Qwen3-MoE on our documents and tokenizer.
Given `--base` too, it continues that model instead.
Given `--like` and `--examples`, it trains a model with the config of ours on our very examples,
whose noise is drawn already. Given `--images` instead of `--examples`, it decodes and crops them.
The clock covers whole steps (loading, clipping and logging included).
Steps that hold a compilation are charged at the rate of the others.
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
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    Qwen3MoeConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from common import steady_speed, wait_for_turn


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


def tokenize(corpus: Path, tokenizer_folder: Path, separator: str = "<|endoftext|>") -> np.ndarray:
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    end = tokenizer.token_to_id(separator)
    documents = corpus.read_text(encoding="utf-8").strip().split("\n\n")
    encoded = (tokenizer.encode(text, add_special_tokens=False).ids for text in documents)
    return np.concatenate([np.array([end, *ids], dtype=np.int32) for ids in encoded])


class Collator:
    """Pads to the longest row of each batch, and notes the batch's real tokens."""

    def __init__(self) -> None:
        self.tokens: list[int] = []

    def __call__(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        batch = {
            key: pad_sequence([row[key] for row in rows], True, -100 * (key == "labels"))
            for key in rows[0]
        }
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        if lengths.min() < lengths.max():
            batch["attention_mask"] = (torch.arange(lengths.max()) < lengths[:, None]).long()
        self.tokens.append(sum(len(row[key]) for row in rows for key in row if key != "labels"))
        return batch


class MaskingCollator(Collator):
    """Masks 15% of the tokens with the collator of `transformers`."""

    def __init__(self, tokenizer_folder: Path) -> None:
        super().__init__()
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
        self._mask = DataCollatorForLanguageModeling(tokenizer)

    def __call__(self, rows: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        inputs, labels = self._mask.torch_mask_tokens(super().__call__(rows)["input_ids"])
        return {"input_ids": inputs, "labels": labels}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("corpus", "tokenizer", "base", "like", "examples", "images", "save"):
        parser.add_argument(f"--{name}", type=Path)
    for name in ("steps", "batch-size", "seq-len", "vocab-size"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("experts", "active-experts", "expert-width"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--experts-implementation")
    for name, size in (("layers", 4), ("width", 256), ("heads", 4), ("ffn-width", 768)):
        parser.add_argument(f"--{name}", type=int, default=size)
    parser.add_argument("--lr", type=float, default=1e-3)
    for name in ("workers", "seed"):
        parser.add_argument(f"--{name}", type=int, default=0)
    for name in ("bf16", "compile", "group", "gpt2", "bert"):
        parser.add_argument(f"--{name}", action="store_true")
    return parser.parse_args()


def model_sizes(args: argparse.Namespace) -> dict[str, int]:
    """Return the sizes under the names that the configs of Llama and BERT share."""
    return {
        "vocab_size": args.vocab_size,
        "num_hidden_layers": args.layers,
        "hidden_size": args.width,
        "num_attention_heads": args.heads,
        "intermediate_size": args.ffn_width,
        "max_position_embeddings": args.seq_len,
    }


def llama(args: argparse.Namespace) -> tuple[PreTrainedModel, Windows]:
    config = LlamaConfig(
        **model_sizes(args),
        tie_word_embeddings=False,
        use_cache=False,
    )
    return LlamaForCausalLM(config), Windows(tokenize(args.corpus, args.tokenizer), args.seq_len)


def mixture(args: argparse.Namespace) -> tuple[PreTrainedModel, Windows]:
    """It has no load-balancing loss, as by default, which only saves it time."""
    config = Qwen3MoeConfig(
        **model_sizes(args),
        num_key_value_heads=args.heads,
        num_experts=args.experts,
        num_experts_per_tok=args.active_experts,
        moe_intermediate_size=args.expert_width,
        norm_topk_prob=True,
        use_cache=False,
    )
    kernel = args.experts_implementation
    model = AutoModelForCausalLM.from_config(config, experts_implementation=kernel)
    return model, Windows(tokenize(args.corpus, args.tokenizer), args.seq_len)


def gpt2(args: argparse.Namespace) -> tuple[PreTrainedModel, Windows]:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_layer": args.layers, "n_embd": args.width, "n_head": args.heads}
    config = GPT2Config(vocab_size=args.vocab_size, use_cache=False, **sizes, **dropouts)
    return GPT2LMHeadModel(config), Windows(tokenize(args.corpus, args.tokenizer), args.seq_len)


def bert(args: argparse.Namespace) -> tuple[PreTrainedModel, Windows]:
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    config = BertConfig(
        **model_sizes(args),
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        pad_token_id=tokenizer.pad_token_id,
    )
    windows = Windows(tokenize(args.corpus, args.tokenizer, tokenizer.sep_token), args.seq_len - 2)
    frame = tokenizer.cls_token_id, tokenizer.sep_token_id
    windows.rows = np.pad(windows.rows, ((0, 0), (1, 1)), constant_values=((0, 0), frame))
    return BertForMaskedLM(config), windows


def continued(args: argparse.Namespace) -> tuple[PreTrainedModel, Windows]:
    model = AutoModelForCausalLM.from_pretrained(args.base, dtype=torch.float32, use_cache=False)
    return model, Windows(tokenize(args.corpus, args.base), args.seq_len)


def like_ours(args: argparse.Namespace) -> tuple[PreTrainedModel, list[dict[str, torch.Tensor]]]:
    config = AutoConfig.from_pretrained(args.like)
    config.use_cache = False
    names = {"inputs": "input_ids", "decoder_inputs": "decoder_input_ids", "labels": "labels"}
    rows = [
        {names[key]: torch.tensor(example[key]) for key in names if key in example}
        for example in json.loads(args.examples.read_text())
    ]
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForMaskedLM
    return kind.from_config(config), rows


def main() -> None:
    args = parse()
    collator = MaskingCollator(args.tokenizer) if args.bert else Collator()
    torch.manual_seed(args.seed)
    new = bert if args.bert else gpt2 if args.gpt2 else mixture if args.experts else llama
    if args.images:
        from peer_images import ImageCollator, on_images

        (model, data), collator = on_images(args.like, args.images), ImageCollator()
    else:
        model, data = (like_ours if args.like else continued if args.base else new)(args)
    clock, loading = Clock(), time.process_time()  # imports and tokenizing, on one core
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        settings = TrainingArguments(
            output_dir=scratch,
            seed=args.seed,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.lr,
            warmup_steps=max(1, args.steps // 10),
            lr_scheduler_type="cosine",
            bf16=args.bf16,
            torch_compile=args.compile,
            use_cpu=not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
            dataloader_drop_last=True,
            dataloader_num_workers=args.workers,
            dataloader_persistent_workers=args.workers > 0,
            remove_unused_columns=not args.images,
            train_sampling_strategy="group_by_length" if args.group else "random",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model, settings, collator, train_dataset=data, callbacks=[clock]).train()
        if args.save:
            model.save_pretrained(args.save)
    counts = [data.mean_tokens * args.batch_size] * args.steps if args.images else collator.tokens
    seconds, tokens = np.array(clock.steps), np.array(counts[: args.steps])
    speed = steady_speed(seconds.tolist(), tokens.tolist())
    result = {
        "step": args.steps,
        "seconds": tokens.sum() / speed,
        "tokens_per_second": speed,
        "startup_seconds": loading + seconds.sum() - tokens.sum() / speed,
        "gpu_mb": torch.cuda.max_memory_allocated() / 1e6 if torch.cuda.is_available() else 0,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
