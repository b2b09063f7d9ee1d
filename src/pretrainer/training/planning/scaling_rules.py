"""The scaling rules behind `auto`. docs/reference/auto.md states them with their evidence."""

import ctypes.util
import math
from collections.abc import Callable, Sequence
from functools import cache

from pretrainer.core.config import value_or
from pretrainer.core.errors import UserError
from pretrainer.models.architecture import Architecture
from pretrainer.models.config import ModelConfig
from pretrainer.models.costs import count_block_parameters, count_inactive_parameters
from pretrainer.models.families.sizes import MODEL_SIZES
from pretrainer.optim.config import OptimConfig
from pretrainer.training.config import Config

# The (layers, hidden size) that `auto` picks from. Each has about twice the parameters of the last.
AUTO_SIZES = [
    *[(2, 64), (2, 96), (2, 128), (2, 192), (3, 256), (4, 320), (6, 384), (8, 512)],
    *[(10, 640), (12, 768), (16, 1024), (20, 1280), (24, 1536), (24, 2048), (32, 2560)],
    *[(26, 3072), (32, 4096)],
]
DEFAULT_MINUTES = {"cpu": 10, "mps": 10, "cuda": 60}
NOMINAL_TOKENS_PER_MINUTE = {"cpu": 1e6, "mps": 1e6, "cuda": 3e7}
MAX_SHORT_RUN_TOKENS = 10_000_000
SCHEDULES_WITH_WARMUP = ("constant_with_warmup", "inverse_sqrt", "tri_stage")
LR_FLOORS = {"tri_stage": 0.05}
# By `model.trainable`. When few of a pretrained model's weights train, each must move further.
LR_FACTORS = {"all": 1, "adapters": 5, "embeddings": 5, "new_embeddings": 5}
POLYNOMIAL_END_LR = 1e-7  # as in `transformers`

find_library = cache(ctypes.util.find_library)  # each lookup starts several processes


def given_model_size(model: ModelConfig) -> tuple[int, int] | None:
    """Return a new model's default layers and width, or None if the budget has to decide them."""
    if model.size != "auto":
        return MODEL_SIZES[model.size]
    if (width := model.width) == "auto":
        return None
    # Take the depth of the standard size with the nearest width.
    return min(reversed(AUTO_SIZES), key=lambda size: abs(size[1] - width))


def assuming_a_gpu(config: Config) -> Config:
    """Return the config for sizing a vocabulary that GPUs on other machines will train with."""
    device = value_or(config.train.device, "cuda")
    return config.replace(train=config.train.replace(device=device))


def nominal_tokens(config: Config) -> float:
    """Return roughly how many tokens a run trains on, without its data, its model or torch."""
    train = config.train
    if train.epochs:
        return math.inf
    if train.tokens:
        return train.tokens
    if train.steps:
        return train.steps * value_or(train.batch_size, 64) * value_or(config.data.seq_len, 512)
    device = train.device
    if device == "auto":
        device = "cuda" if find_library("cuda") else "cpu"  # NVIDIA's driver
    return (train.minutes or DEFAULT_MINUTES[device]) * NOMINAL_TOKENS_PER_MINUTE[device]


def is_short_lm_run(config: Config, corpus_bytes: float) -> bool:
    """Return whether a run will probably start from bigram counts and sample its softmax.

    It then gains from a larger vocabulary, which a run of several epochs would only memorise.
    """
    if config.objective.name != "lm" or config.model.family not in ("auto", "qwen3", "qwen3_moe"):
        return False
    if config.train.sampled_softmax is False or config.model.bigram_init is False or config.stages:
        return False
    if config.model.tie_embeddings is True or value_or(config.train.regularization, 0):
        return False  # tied embeddings cannot hold a bigram model
    return nominal_tokens(config) <= min(corpus_bytes / 4, MAX_SHORT_RUN_TOKENS)


def max_vocab_size(config: Config, corpus_bytes: float = math.inf) -> int:
    """Return the largest vocabulary to train a tokenizer for, given the run's budget.

    A short run cannot learn a large vocabulary, whose output head would take most of its time.
    Only the kind of device counts, so that `prepare` on one machine serves `train` on another.
    """
    tokens = nominal_tokens(config)
    if tokens >= 1e9:
        return 2**15
    return 2**14 if tokens >= 1e8 or is_short_lm_run(config, corpus_bytes) else 2**13


def min_training_tokens(arch: Architecture) -> float:
    """Return the number of training tokens from which a model of this size is worth its cost.

    Large models need 20 per non-embedding parameter (Hoffmann et al., 2022). Small ones need
    fewer, because so much of their compute and their knowledge is in the embeddings. A mixture
    of experts counts as the geometric mean of its total and its active parameters.
    """
    parameters: float = count_block_parameters(arch)
    if inactive := count_inactive_parameters(arch):
        parameters = math.sqrt(parameters * (parameters - inactive))
    return parameters * min(20, 7 * (parameters / 4e5) ** 0.2)


def pick_architecture(
    build: Callable[[int, int], Architecture],
    tokens_for: Callable[[Architecture], float],
    fits: Callable[[Architecture], bool],
    sizes: Sequence[tuple[int, int]],
) -> Architecture:
    """Return the largest of `sizes` that fits in memory and gets enough training tokens."""
    best = build(*sizes[0])
    for size in sizes[1:]:
        arch = build(*size)
        if not fits(arch) or 8 * tokens_for(arch) < min_training_tokens(arch):
            break
        if tokens_for(arch) >= min_training_tokens(arch):
            best = arch
    return best


def auto_seq_len(hidden_size: int) -> int:
    for limit, seq_len in ((512, 256), (768, 512), (1536, 1024)):
        if hidden_size < limit:
            return seq_len
    return 2048


def auto_batch_size(
    tokens: float | None, steps: int | None, hidden_size: int, example_tokens: float, factor: float
) -> int:
    """Return the examples per optimizer step. The best batch size grows with the run's tokens."""
    if tokens is None:
        # Solve batch = 1024 * (steps * batch / 4e5) ** 0.6, with a cap for very many steps.
        batch_tokens = min(1024 * ((steps or 1) * 1024 / 4e5) ** 1.5, hidden_size**2 / 4)
    else:
        batch_tokens = 1024 * (tokens / 4e5) ** 0.6
    # Below 8 times the hidden size, Muon's own matmuls are a large part of the step.
    batch_tokens = min(max(factor * batch_tokens, 8 * hidden_size), 2**22)
    return 2 ** max(0, round(math.log2(batch_tokens / example_tokens)))


def _auto_lr(
    name: str, arch: Architecture, steps: int, pretrained_lr_factor: float | None, is_task: bool
) -> float:
    if pretrained_lr_factor:
        lr = min(3e-4, 1e-4 * 768 / arch.hidden_size) * pretrained_lr_factor
        if is_task:  # a narrow model would hardly move in a task's few steps
            lr = min(1e-3, lr * max(1, 320 / arch.hidden_size) ** 2)
        lr *= LR_FACTORS[arch.finetuning.trainable]
    elif name == "muon":
        lr = 0.008 * math.sqrt(128 / arch.hidden_size) * min(1, (1000 / steps) ** 0.25)
        # Under post-norm, a few large steps can collapse the model to token frequencies.
        if arch.norm.position == "post":
            lr /= 2
    else:
        lr = 0.002 * min(1.5, (256 / arch.hidden_size) ** 0.75)
    return float(f"{lr:.2g}")


def auto_optim(
    config: OptimConfig,
    arch: Architecture,
    steps: int,
    pretrained_lr_factor: float | None = None,
    is_task: bool = False,
) -> OptimConfig:
    """Fill in the `auto` keys of the `optim` section.

    `pretrained_lr_factor` scales a pretrained model's learning rate. It is None for a new model.
    """
    pretrained = bool(pretrained_lr_factor)
    name = value_or(config.name, "adamw" if pretrained else "muon")
    schedule = value_or(config.schedule, "wsd")
    lr = value_or(config.lr, _auto_lr(name, arch, steps, pretrained_lr_factor, is_task))
    if lr * value_or(config.embedding_decay, 0) >= 1:
        raise UserError(
            f"optim.embedding_decay: at a learning rate of {lr:g}, each step would erase the "
            f"embeddings. Set it far below {1 / lr:.3g}, such as to 1."
        )
    # With zero-initialised output projections and QK-norm, Muon needs no warm-up.
    stable_without_warmup = (
        schedule not in SCHEDULES_WITH_WARMUP
        and name == "muon"
        and arch.init == "zero_output"
        and arch.norm.position != "post"
        and not pretrained
    )
    warmup = min(0.1, max(0.01, 100 / steps))
    # A warm-up's first step has a learning rate of 0, which a very short run cannot spare.
    if stable_without_warmup or schedule == "constant" or steps < 10:
        warmup = 0.0
    if config.correct_bias is not None:
        betas, eps = (0.9, 0.999), 1e-6  # as in BERT
    elif name == "muon":
        # AdamW still trains the embeddings. Their gradients are sparse in short runs, so those use
        # a low beta1 and a high beta2.
        betas, eps = (0.5, 0.99) if steps < 3000 else (0.8, 0.95), 1e-10
    else:
        betas, eps = (0.9, 0.95), 1e-8
    lr_floor = LR_FLOORS.get(schedule, 0.0)
    if schedule == "polynomial":
        lr_floor = min(1.0, POLYNOMIAL_END_LR / lr)
    return config.fill_in(
        name=name,
        lr=lr,
        schedule=schedule,
        warmup=value_or(config.warmup, round(warmup, 3)),
        decay=value_or(config.decay, 0.5 if schedule == "tri_stage" else 0.7),
        lr_floor=value_or(config.lr_floor, lr_floor),
        weight_decay=value_or(config.weight_decay, round(0.1 + 0.65 * arch.regularization, 2)),
        embedding_decay=value_or(config.embedding_decay, round(3 * arch.regularization, 2)),
        betas=value_or(config.betas, betas),
        eps=value_or(config.eps, eps),
        momentum=value_or(config.momentum, round(min(0.95, max(0.7, 1 - 4 / math.sqrt(steps))), 2)),
    )
