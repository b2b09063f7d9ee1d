"""Fits a new model's embeddings and output head to the training text, for `model.bigram_init`."""

import base64
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pretrainer.core.seeds import derive_seed
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.data.store.mapped_pages import limit_resident_pages
from pretrainer.models import init_bigrams
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.objectives.lm import LanguageModeling
from pretrainer.parallel.comm import Comm
from pretrainer.training.planning.resolved_run import ResolvedRun

MAX_COUNTED_TOKENS = 8_000_000
WINDOW_LENGTH = 2048


def sample_windows(sampler: BatchSampler, datasets: Sequence[TokenizedDataset]) -> np.ndarray:
    """Return evenly spaced windows of each training corpus, up to its share of the mixture."""
    objective = sampler.objective
    assert isinstance(objective, LanguageModeling)
    sources = [objective.packed_windows(dataset, WINDOW_LENGTH) for dataset in datasets]
    total = min(MAX_COUNTED_TOKENS // WINDOW_LENGTH, sum(map(len, sources)))
    windows = []
    for source, share in zip(sources, sampler.shares(1), strict=True):
        count = min(len(source), int(np.ceil(share * total)))
        for number in range(count):
            limit_resident_pages()
            windows.append(source[number * len(source) // count].tokens.astype(np.int32))
    return np.stack(windows)


def fit_bigram_weights(
    run: ResolvedRun, sampler: BatchSampler, datasets: Sequence[TokenizedDataset], comm: Comm
) -> dict[str, Tensor]:
    """Return the weights by name. Only rank 0 fits them, since other ranks may round otherwise."""
    arch, seed = run.arch, derive_seed(run.config.train.seed, "bigrams")

    def fit() -> dict[str, str]:
        weights = init_bigrams.fit(arch, sample_windows(sampler, datasets), seed)
        return {name: base64.b64encode(x.numpy().tobytes()).decode() for name, x in weights.items()}

    def decode(text: str) -> Tensor:
        values = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32)
        return values.view(arch.vocab_size, arch.hidden_size)

    return {name: decode(text) for name, text in comm.broadcast_object(fit).items()}
