"""Translates the launch flags and DeepSpeed's config into `parallel` and `train` config keys."""

import os
import sys
from urllib.parse import urlsplit

from pretrainer.compat.tencentpretrain.settings import Keys, Settings
from pretrainer.core.config import flatten
from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.core.files import read_json, user_path
from pretrainer.parallel.launchers import find_rank_info

_UNSUPPORTED = {
    "distribute_checkpointed_activations": "each rank keeps its blocks' inputs. Remove it.",
}
# DeepSpeed's keys for logging and buffers, and those that TencentPretrain's flags override.
_IGNORED_DEEPSPEED_KEYS = (
    *("steps_per_print", "wall_clock_breakdown", "flops_profiler.", "tensorboard.", "dump_state"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "optimizer.", "scheduler."),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_opt", "zero_optimization.", "fp16."),
    *("fp32_allreduce", "gradient_accumulation_dtype", "data_types.", "communication_data_type"),
)


def _deepspeed_keys(settings: Settings) -> tuple[Keys, int]:
    """Translate DeepSpeed's config. Return config keys and its gradient accumulation steps."""
    if not (path := user_path(settings.deepspeed_config)).is_file():
        raise UserError(f"--deepspeed_config: {path} does not exist. Check the path.")
    config = {key: x for key, x in flatten(read_json(path)).items() if x and x != "auto"}
    precisions = [name for name in ("bf16", "fp16") if config.pop(f"{name}.enabled", False)]
    offload_devices = {
        config.pop(f"zero_optimization.offload_{x}.device", "none") for x in ("param", "optimizer")
    }
    if config.pop("zero_optimization.cpu_offload", False):
        offload_devices.add("cpu")
    if unsupported := offload_devices - {"cpu", "none"}:
        raise UserError(f"{path}: offloading to {max(unsupported)} cannot be honoured. Use cpu.")
    keys: Keys = {
        "train.precision": precisions[0] if precisions else "fp32",
        "optim.clip": config.pop("gradient_clipping", None),
    }
    accumulation = config.pop("gradient_accumulation_steps", 1)
    zero_stage = config.pop("zero_optimization.stage", 0)
    if settings.enable_zero3 or zero_stage:
        keys |= {"parallel.shard": True, "parallel.offload": "cpu" in offload_devices}
    for key in config:
        if not key.startswith(_IGNORED_DEEPSPEED_KEYS):
            raise UserError(
                f"{path}: {key} cannot be honoured, since Pretrainer does not run DeepSpeed. "
                "Remove it."
            )
    if config:
        sections = ", ".join(dict.fromkeys(key.partition(".")[0] for key in config))
        notice(f"{path}: the flags and Pretrainer's settings replace the other keys of {sections}.")
    if settings.deepspeed_checkpoint_activations:
        if settings.deepspeed_checkpoint_layers_num > 1:
            raise settings.unsupported(
                "deepspeed_checkpoint_layers_num", "each block is recomputed by itself. Remove it."
            )
        keys["train.activation_checkpointing"] = True
    if type(accumulation) is not int or accumulation < 1:
        raise UserError(f"{path}: gradient_accumulation_steps must be a positive integer.")
    return keys, accumulation


def _exec_torchrun(settings: Settings, world_size: int) -> None:
    """Replace this process with a torchrun that runs the same command on this machine's ranks."""
    ranks = list(settings.gpu_ranks)
    first, count = ranks[0], len(ranks)
    is_consecutive = ranks == list(range(first, first + count))
    if world_size % count or first % count or first >= world_size or not is_consecutive:
        raise settings.unsupported(
            "gpu_ranks",
            f"each machine takes an equal range of the {world_size} ranks, such as 0 1 and 2 3.",
        )
    address = urlsplit(settings.master_ip)
    port = address.netloc.rpartition(":")[2]
    if not (address.hostname and port.isdecimal()):
        raise settings.unsupported("master_ip", "write it as tcp://HOST:PORT.")
    if settings.dry_run:
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    torchrun += [f"--nnodes={world_size // count}", f"--node-rank={first // count}"]
    torchrun += [f"--master-addr={address.hostname}", f"--master-port={port}"]
    sys.stdout.flush()
    if sys.__stdout__:
        # With --json, descriptor 1 was pointed at stderr. Rank 0 needs the real stdout back.
        os.dup2(sys.__stdout__.fileno(), 1)
    os.execv(sys.executable, [*torchrun, "-m", "pretrainer", *sys.argv[1:]])


def _set_up_ranks(settings: Settings) -> tuple[int, Keys]:
    """Apply `--world_size` and `--gpu_ranks`. Return the world size and the config keys for it.

    If `--gpu_ranks` lists only some of the ranks, this process is replaced by torchrun.
    """
    world_size, ranks = settings.world_size, settings.gpu_ranks
    _ = settings.master_ip  # every launch line has it, so it never counts as unused
    if rank_info := find_rank_info():
        if settings.is_set("world_size") and world_size != rank_info.size:
            reason = f"the launcher has started {rank_info.size} ranks."
            raise settings.unsupported("world_size", reason)
        return rank_info.size, {}
    if world_size == 1 and len(ranks) == 1:
        if gpu := ranks[0]:  # with one process, the rank is the index of a GPU
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            device = "".join(visible.split(",")[gpu : gpu + 1]) if visible else str(gpu)
            os.environ["CUDA_VISIBLE_DEVICES"] = device
    elif len(ranks) > world_size:
        reason = f"it lists {len(ranks)} ranks, and --world_size is {world_size}."
        raise settings.unsupported("gpu_ranks", reason)
    elif 0 < len(ranks) < world_size:
        _exec_torchrun(settings, world_size)
        return world_size, {}
    return world_size, {"parallel.processes": world_size} if world_size > 1 else {}


def launch_keys(settings: Settings) -> tuple[Keys, int]:
    """Return the config keys for the launch flags, and the gradient accumulation steps."""
    for name, reason in _UNSUPPORTED.items():
        if getattr(settings, name):
            raise settings.unsupported(name, reason)
    keys: Keys = {"train.precision": "fp32", "optim.clip": None}
    accumulation = 1
    if settings.deepspeed:
        keys, accumulation = _deepspeed_keys(settings)
    keys["optim.spike_threshold"] = None  # TencentPretrain applies every step
    if settings.is_set("accumulation_steps"):
        accumulation = settings.accumulation_steps
    world_size, process_keys = _set_up_ranks(settings)
    sizes = {x: getattr(settings, f"{x}_model_parallel_size") for x in ("tensor", "pipeline")}
    keys |= process_keys | {f"parallel.{name}": size for name, size in sizes.items() if size > 1}
    if chunks := settings.virtual_pipeline_model_parallel_size:
        if sizes["pipeline"] == 1:
            reason = "there is no pipeline to interleave. Remove it."
            raise settings.unsupported("virtual_pipeline_model_parallel_size", reason)
        keys["parallel.pipeline_chunks"] = chunks
    dp_size = max(1, world_size // (sizes["tensor"] * sizes["pipeline"]))
    keys["train.batch_size"] = settings.batch_size * dp_size * accumulation
    if accumulation > 1:
        keys["train.micro_batch_size"] = settings.batch_size
    return keys, accumulation
