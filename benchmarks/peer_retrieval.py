"""Trains with SentenceTransformerTrainer, or scores saved models. Prints one JSON line."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from sentence_transformers import SentenceTransformer


def read_pairs(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def search_task(path: Path) -> tuple[list[str], list[str], np.ndarray]:
    """Return the distinct queries and passages, and a matrix of which are relevant to which."""
    pairs = read_pairs(path)
    queries, passages = (sorted({pair[key] for pair in pairs}) for key in ("query", "passage"))
    relevant = np.zeros((len(queries), len(passages)))
    for pair in pairs:
        relevant[queries.index(pair["query"]), passages.index(pair["passage"])] = 1
    return queries, passages, relevant


def train(args: argparse.Namespace) -> dict[str, Any]:
    """Train, write the last step's checkpoint, validate once and save the model, as we do."""
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from transformers import PrinterCallback

    model = SentenceTransformer(args.model, device="cpu")
    model.max_seq_length = args.length
    arguments = SentenceTransformerTrainingArguments(
        args.out,
        use_cpu=True,
        batch_sampler="no_duplicates",
        report_to="none",
        disable_tqdm=True,
        **json.loads(args.settings),
    )
    trainer = SentenceTransformerTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(read_pairs(args.train)),
        loss=MultipleNegativesRankingLoss(model),
    )
    trainer.remove_callback(PrinterCallback)
    seconds = trainer.train().metrics["train_runtime"]
    queries, passages, relevant = search_task(args.valid)
    answers = {n: set(np.flatnonzero(row).tolist()) for n, row in enumerate(relevant)}
    evaluator = InformationRetrievalEvaluator(
        dict(enumerate(queries)), dict(enumerate(passages)), answers, write_csv=False
    )
    ndcg = evaluator(model)[evaluator.primary_metric]
    model.save_pretrained(args.out, create_model_card=False)
    return {"seconds": seconds, "ndcg_at_10": ndcg}


def score(args: argparse.Namespace) -> dict[str, Any]:
    """Compute each model's nDCG@10 with scikit-learn, which neither side uses."""
    from sklearn.metrics import ndcg_score

    queries, passages, relevant = search_task(args.valid)
    scores = []
    for name in args.models:
        model = SentenceTransformer(name, device="cpu")
        model.max_seq_length = args.length
        similarities = model.similarity(
            model.encode_query(queries), model.encode_document(passages)
        )
        scores.append(ndcg_score(relevant, similarities.numpy(), k=10))
    return {"ndcg_at_10": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("valid", type=Path)
    parser.add_argument("length", type=int)
    commands = parser.add_subparsers(required=True)
    training = commands.add_parser("train")
    training.add_argument("train", type=Path)
    for name in ("model", "out", "settings"):
        training.add_argument(name)
    training.set_defaults(run=train)
    scoring = commands.add_parser("score")
    scoring.add_argument("models", nargs="+")
    scoring.set_defaults(run=score)
    args = parser.parse_args()
    print(json.dumps(args.run(args)))


if __name__ == "__main__":
    main()
