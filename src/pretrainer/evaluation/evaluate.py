"""Scoring a stored model on files."""

from typing import Any

from pretrainer.core.config import chosen
from pretrainer.core.console import Progress
from pretrainer.core.errors import UserError
from pretrainer.data.config import DataConfig
from pretrainer.data.locate import locate
from pretrainer.data.prepare import prepare_corpus
from pretrainer.hf.locate import find_model
from pretrainer.objectives.config import OBJECTIVES, ObjectiveConfig

BATCH_TOKENS = {"cpu": 2048, "mps": 8192, "cuda": 16384}


def evaluate_model(name: str, data: DataConfig, device: str) -> dict[str, Any]:
    corpora = [locate(corpus, "--data") for corpus in data.corpora("valid")]
    saved = find_model(name)
    seq_len = chosen(data.seq_len, saved.seq_len)
    if saved.shape.positions == "learned" and seq_len > saved.shape.max_positions:
        raise UserError(f"{name} has {saved.shape.max_positions} positions. Lower --seq-len.")
    config = ObjectiveConfig.parse(saved.training.get("objective", {}), "objective.")
    kind, tokenizer = OBJECTIVES[config.name], saved.own_tokenizer()
    tokenizer.require(kind.special_tokens, config.name)
    prepared = [prepare_corpus(located, tokenizer, split=False) for located in corpora]
    for part in prepared:
        part.announce()

    from pretrainer.evaluation.score import score
    from pretrainer.hf.load import load_weights
    from pretrainer.parallel.device import pick_device

    model = load_weights(saved, pick_device(device, "device"))
    objective = kind(config.options(), tokenizer, seq_len, data)
    batch_size = max(1, BATCH_TOKENS[model.device.type] // seq_len)
    with Progress("Scoring", 1) as progress:
        return score(model, objective, [part.main for part in prepared], batch_size, None, progress)
