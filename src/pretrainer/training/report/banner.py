"""Prints a run's model and settings before its first step."""

import numpy as np

from pretrainer.core.console import notice, parameter_count, pluralize, quantity, warn
from pretrainer.data.sampling.timeline import Phase
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import parameter_counts
from pretrainer.objectives.batch_sampler import BatchSampler
from pretrainer.training.float8 import print_float8
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.hardware import peak_flops
from pretrainer.training.planning.resolved_run import ResolvedRun
from pretrainer.training.planning.sizer import max_epochs
from pretrainer.training.step.cuda_graphs import uses_cuda_graphs


def print_head_changes(base: PretrainedSource, arch: Architecture) -> None:
    """Say which heads of the pretrained model are replaced or dropped, and if its mask changes."""
    old = base.arch
    for head in arch.head.kinds:
        if head not in old.head.kinds or arch.head_output_meaning(head) != old.head_output_meaning(
            head
        ):
            notice(f"{base.name} has no {head} head for this data, so a new one is trained.")
    if arch.moe.num_experts and not old.moe.num_experts:
        notice(f"{base.name} is upcycled: each expert starts as a copy of its layer's MLP.")
    if arch.mask != old.mask:
        notice(f"{base.name} was trained with the mask {old.mask}, and goes on with {arch.mask}.")
    for head in old.head.kinds:
        if head not in arch.head.kinds:
            notice(f"The {head} head of {base.name} has no use here and is left out.")


def _print_model(arch: Architecture, size: int) -> None:
    vocabulary = f", vocabulary {arch.vocab_size:,}" if arch.vocab_size else ""
    counts = parameter_count(parameter_counts(arch, size), "parameters")
    notice(f"Model: {counts}; {arch.summary}{vocabulary}")
    if patches := arch.image_patches:
        height, width = patches.size
        notice(f"  Images are {height} by {width} pixels, in {patches.count} patches.")
    if arch.hf_model:
        notice(f"  It runs as {class_name(arch)}, without Pretrainer's fast paths.")
    if arch.moe.top_k == 1 < arch.moe.num_experts and arch.moe.normalize:
        warn(
            "a token's one expert always has the weight 1, so the routers learn only to balance. "
            "Set model.active_experts=2, or train a new qwen3_moe."
        )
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


def _print_recipe(run: ResolvedRun, sampler: BatchSampler) -> None:
    if run.config.model.bigram_init is True:
        notice("  model.bigram_init: the model starts from the text's bigram counts")
    if run.config.train.sampled_softmax is True:
        notice("  train.sampled_softmax: the training loss is an estimate; validation is exact")
    if note := sampler.objective.training_note():
        notice(f"  {note}")
    if strength := run.arch.regularization:
        notice(
            f"  train.regularization={strength:g}: dropout and noise for many epochs, which raise "
            "the training loss"
        )


def _print_device(run: ResolvedRun) -> None:
    kernels, hardware = run.kernels, run.hardware
    choices = [hardware.precision, "compiled" if kernels.compile else "not compiled"]
    if uses_cuda_graphs(run):
        choices.append("CUDA graphs")
    if kernels.matmul != "torch":
        choices.append(f"{kernels.matmul} matmuls")
    if kernels.native and not run.arch.hf_model:
        choices.append("kernels in C")
    choices.append(run.step_summary)
    if hardware.device.type == "cuda" and run.config.train.deterministic:
        choices.append("deterministic kernels")
    notice(f"Device: {run.device_label}; {', '.join(choices)}")
    flops, basis = peak_flops(hardware)
    notice(f"  MFU is a share of {basis}, {flops / 1e12:.3g} TFLOP/s for each rank.")
    if run.config.train.fp8:
        print_float8(run)


def _size_of_step(phase: Phase, sampler: BatchSampler) -> str:
    about = "" if sampler.objective.fixed_length else "about "
    return f"{phase.batch_size} x {about}{phase.example_tokens:.0f} tokens"


def print_stage_start(step: int, sampler: BatchSampler) -> None:
    """Say that a stage begins at `step`, or that a branch changes it, and what then holds."""
    phase = sampler.timeline.phase(step)
    if phase.stage is None:
        return
    mixture = ""
    if len(sampler.sources) > 1:
        tokens = np.multiply(
            sampler.shares(step), [x.tokens for x in sampler.workloads(phase.seq_len)]
        )
        mixture = f", mixed {' : '.join(f'{x:.0%}' for x in tokens / tokens.sum())}"
    verb = "goes on" if sampler.timeline.phase(step - 1).stage == phase.stage else "begins"
    size = _size_of_step(phase, sampler)
    notice(f"Step {step}: stages[{phase.stage}] {verb}, with {size}{mixture}.")


def _source_usage(sampler: BatchSampler, phase: Phase, steps: int) -> np.ndarray:
    """Return the tokens and the epochs that each source gives in a phase."""
    drawn = np.array(sampler.examples_per_source(phase.start, phase.start + steps - 1))
    lengths = [work.tokens for work in sampler.workloads(phase.seq_len)]
    sizes = [len(source) for source in sampler.cut(phase.seq_len).sources]
    return np.stack([drawn * lengths, drawn / sizes])


def _print_shares(
    sampler: BatchSampler, names: list[str], usage: np.ndarray, first: int, last: int, indent: str
) -> None:
    """Print each corpus's share of the steps `first` to `last`, unless one corpus has them all."""
    timeline = sampler.timeline
    examples = sum(x.batch_size * steps for x, steps in timeline.spans(last) if x.start >= first)
    total = timeline.tokens(last) - timeline.tokens(first - 1)
    has_dropped = sum(sampler.examples_per_source(first, last)) < examples
    if len(names) == 1 and not has_dropped:
        return
    for name, (tokens, epochs) in zip(names, usage.T, strict=True):
        notice(f"{indent}{name}: {tokens / total:.1%} of the tokens, {epochs:.2f} epochs")
    if has_dropped:
        rest = max(0.0, 1 - usage[0].sum() / total)
        notice(f"{indent}corpora that are no longer in data.train: {rest:.1%} of the tokens")


def _print_stage(
    phase: Phase, steps: int, usage: np.ndarray, sampler: BatchSampler, names: list[str]
) -> None:
    label = "" if phase.stage is None else f"stages[{phase.stage}], "
    notice(
        f"  {label}steps {phase.start:,} to {phase.start + steps - 1:,}: "
        f"{_size_of_step(phase, sampler)} ({quantity(steps * phase.step_tokens)} tokens)"
    )
    last = phase.start + steps - 1
    _print_shares(sampler, names, usage, phase.start, last, indent="    ")


def print_banner(
    run: ResolvedRun, num_parameters: int, sampler: BatchSampler, data: PreparedData
) -> None:
    """Print the model, the budget, the stages, each corpus's share of the tokens and the device."""
    spans = run.timeline.spans(run.steps)
    usages = [_source_usage(sampler, phase, steps) for phase, steps in spans]
    total = np.sum(usages, axis=0)
    epochs = total[1]
    sizes = [len(source) for source in sampler.sources]
    names = [corpus.corpus_files.corpus.path for corpus in data.train]
    steps_text = pluralize(run.steps, "step")
    if len(spans) == 1:
        steps_text += f" of {_size_of_step(spans[0][0], sampler)}"
    _print_model(run.arch, num_parameters)
    notice(
        f"Run: {run.config.objective.name}, {steps_text} "
        f"({quantity(run.tokens)} tokens, {np.average(epochs, weights=sizes):.2f} epochs), "
        f"{run.optim.name} at {run.optim.lr:g}, {run.optim.schedule} schedule"
    )
    _print_recipe(run, sampler)
    if len(spans) > 1:
        for (phase, steps), usage in zip(spans, usages, strict=True):
            _print_stage(phase, steps, usage, sampler, names)
        if len(run.timeline.sources) > 1:
            notice("  all steps:")
    _print_shares(sampler, names, total, 1, run.steps, indent="    " if len(spans) > 1 else "  ")
    _print_device(run)
    for name, source_epochs in zip(names, epochs, strict=True):
        if source_epochs > max_epochs(run.config) + 1:
            warn(f"{name} is repeated {source_epochs:.0f} times, so the model may memorise it.")
