"""Fine-tuning with the Trainer, as the examples of `transformers` do it. Prints one JSON line."""

import argparse
import csv
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from scipy.stats import spearmanr
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import f1_score

Rows = list[dict[str, Any]]


def cells(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def sst2(path: Path, tokenizer: Any, tags: list[str]) -> Rows:
    return [{**tokenizer(text), "labels": int(label)} for text, label in cells(path)[1:]]


def stsb(path: Path, tokenizer: Any, tags: list[str]) -> Rows:
    return [{**tokenizer(a, b), "labels": float(score)} for *_, a, b, score in cells(path)[1:]]


def goemotions(path: Path, tokenizer: Any, tags: list[str]) -> Rows:
    return [
        {**tokenizer(text), "labels": [float(str(n) in labels.split(",")) for n in range(28)]}
        for text, labels, _ in cells(path)
    ]


def wnut17(path: Path, tokenizer: Any, tags: list[str]) -> Rows:
    """`tags` gains each new one. A word that has no token is unknown, so that all are scored."""
    rows, words, labels = [], [], []
    for row in [*cells(path), []]:
        if any(row):
            tags += [row[1]] * (row[1] not in tags)
            words.append(row[0] if tokenizer.tokenize(row[0]) else tokenizer.unk_token)
            labels.append(tags.index(row[1]))
        elif words:
            ids = (encoded := tokenizer(words, is_split_into_words=True)).word_ids()
            firsts = [-100 if x in (None, ids[n - 1]) else labels[x] for n, x in enumerate(ids)]
            rows.append({**encoded, "labels": firsts})
            words, labels = [], []
    return rows


def score(name: str, logits: np.ndarray, true: np.ndarray, tags: list[str]) -> float:
    if name == "stsb":
        return spearmanr(logits[:, 0], true).statistic
    if name == "goemotions":
        return f1_score(true, logits > 0, average="micro")
    if name == "sst2":
        return (logits.argmax(-1) == true).mean()
    sides = (
        [[tags[n] for n in x[y >= 0]] for x, y in zip(side, true, strict=True)]
        for side in (true, logits.argmax(-1))
    )
    return entity_f1(*sides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("name", "model", "train", "valid", "settings"):
        parser.add_argument(name)
    args, tags = parser.parse_args(), []
    settings, read = json.loads(args.settings), globals()[args.name]
    transformers.set_seed(settings["seed"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train, valid = (read(Path(path), tokenizer, tags) for path in (args.train, args.valid))
    kind = "Token" if tags else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        args.model, num_labels=len(tags) or {"sst2": 2, "stsb": 1, "goemotions": 28}[args.name]
    )
    pad = (
        transformers.DataCollatorForTokenClassification
        if tags
        else transformers.DataCollatorWithPadding
    )
    with tempfile.TemporaryDirectory() as out:
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            out, use_cpu=True, per_device_eval_batch_size=64, **quiet, **settings
        )
        trainer = transformers.Trainer(model, arguments, pad(tokenizer), train)
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
        found = trainer.predict(valid)
        trainer.save_model(out)
    result = score(args.name, found.predictions, found.label_ids, tags)
    print(json.dumps({"score": float(result), "seconds": seconds}))


if __name__ == "__main__":
    main()
