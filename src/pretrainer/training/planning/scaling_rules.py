"""The rules behind `auto`. docs/reference/auto.md states them with their evidence."""

import math
from collections.abc import Callable

from pretrainer.core.config import value_or
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_block_parameters
from pretrainer.optim.config import OptimConfig
from pretrainer.training.config import Config

# (layers, width), each with about twice the weights of the one before.
LADDER = [
    *[(2, 64), (2, 96), (2, 128), (2, 192), (3, 256), (4, 320), (6, 384), (8, 512)],
    *[(10, 640), (12, 768), (16, 1024), (20, 1280), (24, 1536), (24, 2048), (32, 2560)],
    *[(26, 3072), (32, 4096)],
]
BUILT_ON_WARMUP = ("constant_with_warmup", "inverse_sqrt", "tri_stage")
FLOORS = {"tri_stage": 0.05}
# The fewer weights of a loaded model learn, the further each has to go.
PARTIAL_RATES = {"all": 1, "adapters": 5, "embeddings": 5, "new_embeddings": 5}
POLYNOMIAL_END = 1e-7  # the rate, as in `transformers`


def largest_vocabulary(config: Config) -> int:
    """A short run cannot fill a large vocabulary, whose head would take most of its time.

    This looks at no hardware, so that `prepare` on one machine serves `train` on another.
    """
    train = config.train
    if train.epochs:
        return 2**15
    per_step = value_or(train.batch_size, 64) * value_or(config.data.seq_len, 512)
    tokens = train.tokens or (train.steps or 0) * per_step or (train.minutes or 0) * 1e6
    return 2**13 if tokens < 1e8 else 2**14 if tokens < 1e9 else 2**15


def tokens_wanted(arch: Architecture) -> float:
    """Return the tokens from which a model is worth its cost.

    Large models want 20 per weight of their blocks (Hoffmann et al., 2022). Small ones want
    fewer, because so much of their work and their knowledge is in the vocabulary's tables.
    """
    weights = count_block_parameters(arch)
    return weights * min(20, 7 * (weights / 4e5) ** 0.2)


def pick_shape(
    build: Callable[[int, int], Architecture],
    tokens_for: Callable[[Architecture], float],
    fits: Callable[[Architecture], bool],
) -> Architecture:
    """Return the largest rung that the budget, the corpus and the memory can all feed."""
    best = build(*LADDER[0])
    for rung in LADDER[1:]:
        arch = build(*rung)
        if not fits(arch) or 8 * tokens_for(arch) < tokens_wanted(arch):
            break
        if tokens_for(arch) >= tokens_wanted(arch):
            best = arch
    return best


def auto_seq_len(width: int) -> int:
    return 256 if width < 512 else 512 if width < 768 else 1024 if width < 1536 else 2048


def auto_batch_size(tokens: float | None, steps: int | None, width: int, length: float) -> int:
    """Return examples per update. The best batch grows with the length of the run."""
    if tokens is None:
        # Solve batch = 1024 * (steps * batch / 4e5) ** 0.6, but let no step count run away.
        wanted = min(1024 * ((steps or 1) * 1024 / 4e5) ** 1.5, width**2 / 4)
    else:
        wanted = 1024 * (tokens / 4e5) ** 0.6
    # Below 8 tokens per unit of width, Muon's own products are a large part of the step.
    wanted = min(max(wanted, 8 * width), 2**22)
    return 2 ** max(0, round(math.log2(wanted / length)))


def auto_optim(
    config: OptimConfig, arch: Architecture, steps: int, continued: float, task: bool = False
) -> OptimConfig:
    """`continued` is 0 for a new model, and else the objective's multiple of the usual rate."""
    name = value_or(config.name, "adamw" if continued else "muon")
    # Under post-norm, a few large steps drown the tokens, and the model predicts frequencies.
    fragile = arch.norm.position == "post"
    if continued:
        rate = min(3e-4, 1e-4 * 768 / arch.hidden_size) * continued
        if task:  # in its few steps, a narrow model would hardly move
            rate = min(1e-3, rate * max(1, 320 / arch.hidden_size) ** 2)
        rate *= PARTIAL_RATES[arch.finetuning.trainable]
    elif name == "muon":
        rate = 0.008 * math.sqrt(128 / arch.hidden_size) * min(1, (1000 / steps) ** 0.25)
        rate /= 1 + fragile
    else:
        rate = 0.002 * min(1.5, (256 / arch.hidden_size) ** 0.75)
    # Zero-initialised outputs and normalised queries make a warm-up needless under Muon.
    steady = (
        config.schedule not in BUILT_ON_WARMUP
        and name == "muon"
        and arch.init == "zero_output"
        and not fragile
        and not continued
    )
    schedule, rate = value_or(config.schedule, "wsd"), value_or(config.lr, float(f"{rate:.2g}"))
    # A warm-up spends its first step at zero, which a handful of steps cannot spare.
    warmup = (
        0.0 if steady or schedule == "constant" or steps < 10 else min(0.1, max(0.01, 100 / steps))
    )
    # The tables that AdamW keeps under Muon see most tokens in few of a small run's batches.
    tables = (0.5, 0.99) if steps < 3000 else (0.8, 0.95)
    betas, eps = (tables, 1e-10) if name == "muon" else ((0.9, 0.95), 1e-8)
    if config.correct_bias is not None:
        betas, eps = (0.9, 0.999), 1e-6  # BERT's
    floor = (
        min(1.0, POLYNOMIAL_END / rate) if schedule == "polynomial" else FLOORS.get(schedule, 0.0)
    )
    return config.resolved(
        name=name,
        lr=rate,
        schedule=schedule,
        warmup=value_or(config.warmup, round(warmup, 3)),
        decay=value_or(config.decay, 0.5 if schedule == "tri_stage" else 0.7),
        lr_floor=value_or(config.lr_floor, floor),
        weight_decay=value_or(config.weight_decay, 0.1),
        betas=value_or(config.betas, betas),
        eps=value_or(config.eps, eps),
        momentum=value_or(config.momentum, round(min(0.95, max(0.7, 1 - 4 / math.sqrt(steps))), 2)),
    )
