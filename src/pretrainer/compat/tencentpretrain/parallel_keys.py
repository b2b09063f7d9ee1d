"""The flags for ranks and for DeepSpeed as our sections `parallel` and `train`."""

import os
import sys
from typing import Any
from urllib.parse import urlsplit

from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.parallel.launchers import find_rank_info

Keys = dict[str, Any]
_REFUSED = {
    "virtual_pipeline_model_parallel_size": "each rank holds one run of layers. Remove it.",
    "distribute_checkpointed_activations": "each rank keeps its blocks' inputs. Remove it.",
}
# DeepSpeed's keys for its logs and its buffers, and those that that tool's flags overrule.
_WITHOUT_EFFECT = (
    *("steps_per_print", "wall_clock_breakdown", "flops_profiler.", "tensorboard.", "dump_state"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer.", "scheduler."),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_opt", "zero_optimization.", "fp16."),
    *("fp32_allreduce", "gradient_accumulation_dtype", "data_types.", "communication_data_type"),
)


def _deepspeed(settings: Settings) -> Keys:
    if not (path := user_path(settings.deepspeed_config)).is_file():
        raise UserError(f"--deepspeed_config: {path} does not exist. Check the path.")
    given = {key: x for key, x in flatten(read_json(path)).items() if x and x != "auto"}
    precisions = [name for name in ("bf16", "fp16") if given.pop(f"{name}.enabled", False)]
    places = {
        given.pop(f"zero_optimization.offload_{x}.device", "none") for x in ("param", "optimizer")
    }
    places |= {"cpu"} if given.pop("zero_optimization.cpu_offload", False) else set()
    if places - {"cpu", "none"}:
        raise UserError(
            f"{path}: offloading to {max(places - {'cpu', 'none'})} cannot be honoured. Use cpu."
        )
    keys: Keys = {
        "train.precision": [*precisions, "fp32"][0],
        "optim.clip": given.pop("gradient_clipping", None),
    }
    keys["accumulation"] = given.pop("gradient_accumulation_steps", 1)
    if settings.enable_zero3 | bool(given.pop("zero_optimization.stage", 0)):
        keys |= {"parallel.shard": True, "parallel.offload": "cpu" in places}
    for key in (key for key in given if not key.startswith(_WITHOUT_EFFECT)):
        raise UserError(
            f"{path}: {key} cannot be honoured, since DeepSpeed does not run here. Remove it."
        )
    if given:
        names = dict.fromkeys(key.partition(".")[0] for key in given)
        notice(
            f"{path}: the flags and our own settings stand in for the rest of {', '.join(names)}."
        )
    if settings.deepspeed_checkpoint_activations:
        if settings.deepspeed_checkpoint_layers_num > 1:
            raise settings.refusal(
                "deepspeed_checkpoint_layers_num", "each block is recomputed by itself. Remove it."
            )
        keys["train.activation_checkpointing"] = True
    return keys


def _on_this_machine(settings: Settings, size: int) -> None:
    """Become the torchrun that starts this machine's part of the ranks, with this command line."""
    ranks, address = list(settings.gpu_ranks), urlsplit(settings.master_ip)
    first, count = ranks[0], len(ranks)
    if size % count or first % count or first >= size or ranks != list(range(first, first + count)):
        raise settings.refusal(
            "gpu_ranks",
            f"each machine takes an equal run of the {size} ranks, such as 0 1 and 2 3.",
        )
    if not (address.hostname and address.netloc.rpartition(":")[2].isdecimal()):
        raise settings.refusal("master_ip", "write it as tcp://HOST:PORT.")
    flags = {"nnodes": size // count, "node-rank": first // count, "nproc-per-node": count}
    flags |= {"master-addr": address.hostname, "master-port": address.netloc.rpartition(":")[2]}
    if not settings.dry_run:
        sys.stdout.flush()
        words = [f"--{name}={value}" for name, value in flags.items()]
        os.execv(
            sys.executable,
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *words,
                "-m",
                "pretrainer",
                *sys.argv[1:],
            ],
        )


def _ranks(settings: Settings) -> tuple[int, Keys]:
    size, ranks, _ = settings.world_size, settings.gpu_ranks, settings.master_ip
    if seat := find_rank_info():
        if settings.given("world_size") and size != seat.size:
            raise settings.refusal("world_size", f"the launcher has started {seat.size} ranks.")
        return seat.size, {}
    if size == 1 and len(ranks) == 1:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if ranks[0]:
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                "".join(visible.split(",")[ranks[0] :][:1]) if visible else str(ranks[0])
            )
    elif len(ranks) > size:
        raise settings.refusal(
            "gpu_ranks", f"it lists {len(ranks)} ranks, and --world_size is {size}."
        )
    elif 0 < len(ranks) < size:
        _on_this_machine(settings, size)
        return size, {}
    return size, {"parallel.processes": size} if size > 1 else {}


def launch_keys(settings: Settings) -> tuple[Keys, int]:
    """Return them with the number of batches that make one update on each rank."""
    for name, reason in _REFUSED.items():
        if getattr(settings, name):
            raise settings.refusal(name, reason)
    keys: Keys = {"train.precision": "fp32", "optim.clip": None}
    keys |= _deepspeed(settings) if settings.deepspeed else {}
    theirs = keys.pop("accumulation", 1)
    if type(theirs) is not int or theirs < 1:
        raise UserError(
            f"{settings.deepspeed_config}: gradient_accumulation_steps is no count. Correct it."
        )
    accumulation = settings.accumulation_steps if settings.given("accumulation_steps") else theirs
    ranks, own = _ranks(settings)
    parts = {x: getattr(settings, f"{x}_model_parallel_size") for x in ("tensor", "pipeline")}
    keys |= own | {f"parallel.{name}": count for name, count in parts.items() if count > 1}
    copies = max(1, ranks // (parts["tensor"] * parts["pipeline"]))
    keys["train.batch_size"] = settings.batch_size * copies * accumulation
    if accumulation > 1:
        keys["train.micro_batch_size"] = settings.batch_size
    return keys, accumulation
