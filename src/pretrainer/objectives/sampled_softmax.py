"""Chooses the tokens whose logits a training step computes, for `train.sampled_softmax`.

The output head of a small model takes most of its time. So a step scores only the tokens that are
a label anywhere in its batch, and a sample of the others. Each sampled token stands for several,
so the softmax's denominator is estimated without bias. The choice depends on the whole batch and
on the step, so that micro-batches and ranks do not change it.
"""

import math

import numpy as np

from pretrainer.core.seeds import derive_seed
from pretrainer.data.sampling.collate import Arrays
from pretrainer.nn.config import IGNORE

CLASSES_PER_LABEL = 2.5  # for each distinct label. Text with more of them needs more classes too
MIN_SHARE, MAX_SHARE = 1 / 16, 3 / 4  # of the vocabulary; above the maximum, all of it is scored
CLASS_MULTIPLE = 256  # so that the logits have few shapes


def sample_classes(labels: np.ndarray, vocab_size: int, seed: int, step: int) -> Arrays:
    """Return the arrays to add to each of a step's micro-batches, given all of its labels.

    `classes` has the tokens' ids in ascending order. `classes.bias` has the logarithm of the number
    of tokens that each stands for. There are no arrays if sampling would save little.
    """
    is_label = np.zeros(vocab_size, bool)
    is_label[labels[labels != IGNORE]] = True
    others = np.flatnonzero(~is_label)
    num_labels = vocab_size - len(others)
    wanted = max(CLASSES_PER_LABEL * num_labels, MIN_SHARE * vocab_size)
    count = math.ceil(wanted / CLASS_MULTIPLE) * CLASS_MULTIPLE
    if count > MAX_SHARE * vocab_size:
        return {}
    rng = np.random.default_rng(derive_seed(seed, "classes", step))
    is_chosen = is_label.copy()
    is_chosen[rng.choice(others, count - num_labels, replace=False)] = True
    classes = np.flatnonzero(is_chosen)
    bias = np.where(is_label[classes], 0, np.log(len(others) / (count - num_labels)))
    return {"classes": classes, "classes.bias": bias.astype(np.float32)}
