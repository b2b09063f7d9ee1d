"""Prints a run's model and settings before its first step."""

from pretrainer.core.console import notice, pluralize, quantity, warn
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.training.float8 import print_float8
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.hardware import peak_flops
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.planning.sizing import max_epochs


def print_head_changes(base: PretrainedSource, arch: Architecture) -> None:
    """Say which heads of the pretrained model are replaced or dropped, and if its mask changes."""
    old = base.arch
    for head in arch.head.kinds:
        if head not in old.head.kinds or arch.head_output_meaning(head) != old.head_output_meaning(
            head
        ):
            notice(f"{base.name} has no {head} head for this data, so a new one is trained.")
    if arch.mask != old.mask:
        notice(f"{base.name} was trained with the mask {old.mask}, and goes on with {arch.mask}.")
    for head in old.head.kinds:
        if head not in arch.head.kinds:
            notice(f"The {head} head of {base.name} has no use here and is left out.")


def _print_model(arch: Architecture, size: int) -> None:
    vocabulary = f", vocabulary {arch.vocab_size:,}" if arch.vocab_size else ""
    notice(f"Model: {quantity(size)} parameters; {arch.summary}{vocabulary}")
    if patches := arch.image_patches:
        height, width = patches.size
        notice(f"  Images are {height} by {width} pixels, in {patches.count} patches.")
    if arch.hf_model:
        notice(f"  It runs as {class_name(arch)}, without Pretrainer's fast paths.")
    if arch.finetuning.trainable != "all":
        trained = arch.finetuning.trainable.replace("_", " ")
        if arch.finetuning.lora and trained != "adapters":
            trained = f"adapters and {trained}"
        notice(f"  Only its {trained} are trained.")
    if (labels := arch.head.labels) and arch.head.problem != "regression":
        more = ", ..." if len(labels) > 12 else ""
        notice(f"  {len(labels):,} classes: {', '.join(labels[:12])}{more}")
    if reason := why_no_hf_class(arch):
        notice(f"  transformers has no class for {reason}, so only Pretrainer will load the model.")


def _print_device(run: ResolvedRun) -> None:
    kernels, hardware = run.kernels, run.hardware
    choices = [hardware.precision, "compiled" if kernels.compile else "not compiled"]
    if kernels.matmul != "torch":
        choices.append(f"{kernels.matmul} matmuls")
    if kernels.native and not run.arch.hf_model:
        choices.append("kernels in C")
    if kernels.recompute:
        choices.append("activation checkpointing")
    choices.append(f"micro-batch {run.micro_batch_size}")
    if hardware.device.type == "cuda" and run.config.train.deterministic:
        choices.append("deterministic kernels")
    notice(f"Device: {run.device_label}; {', '.join(choices)}")
    flops, basis = peak_flops(hardware)
    notice(f"  MFU is a share of {basis}, {flops / 1e12:.3g} TFLOP/s for each rank.")
    if run.config.train.fp8:
        print_float8(run)


def print_banner(
    run: ResolvedRun, num_parameters: int, sampler: BatchSampler, data: PreparedData
) -> None:
    """Print the model, the budget, the device, and each corpus's share of the tokens."""
    examples = run.steps * run.batch_size
    length = sampler.workload.tokens
    _print_model(run.arch, num_parameters)
    notice(
        f"Run: {run.config.objective.name}, {pluralize(run.steps, 'step')} of {run.batch_size} x "
        f"{'' if sampler.objective.fixed_length else 'about '}{length:.0f} tokens "
        f"({quantity(examples * length)} tokens, {examples / sampler.num_examples:.2f} epochs), "
        f"{run.optim.name} at {run.optim.lr:g}, {run.optim.schedule} schedule"
    )
    _print_device(run)
    order = sampler.shuffler
    corpora = zip(
        data.train, order.sizes, order.counts_per_source(examples), sampler.workloads, strict=True
    )
    for corpus, size, drawn, work in corpora:
        name = corpus.corpus_files.corpus.path
        epochs = drawn / size
        if len(data.train) > 1:
            share = drawn * work.tokens / (examples * length)
            notice(f"  {name}: {share:.1%} of the tokens, {epochs:.2f} epochs")
        if epochs > max_epochs(run.config) + 1:
            warn(f"{name} is repeated {epochs:.0f} times, so the model may memorise it.")
