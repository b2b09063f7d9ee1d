"""What a run says about its choices before its first step."""

from pretrainer.core.console import counted, notice, quantity
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.training.inputs.corpora import PreparedData
from pretrainer.training.planning.hardware import Hardware
from pretrainer.training.planning.resolve import most_epochs
from pretrainer.training.trainer import Trainer


def announce_heads(base: PretrainedSource, arch: Architecture) -> None:
    old = base.arch
    for head in arch.head.kinds:
        if head not in old.head.kinds or arch.head_outputs(head) != old.head_outputs(head):
            notice(f"{base.name} has no {head} head for this data, so a new one is trained.")
    if arch.mask != old.mask:
        notice(f"{base.name} was trained with the mask {old.mask}, and goes on with {arch.mask}.")
    for head in (head for head in old.head.kinds if head not in arch.head.kinds):
        notice(f"The {head} head of {base.name} has no use here and is left out.")


def _announce_model(arch: Architecture, size: int) -> None:
    words = f", vocabulary {arch.vocab_size:,}" * bool(arch.vocab_size)
    notice(f"Model: {quantity(size)} parameters; {arch.summary}{words}")
    if patches := arch.image_patches:
        height, width = patches.size
        notice(f"  Images are {height} by {width} pixels, in {patches.count} patches.")
    if arch.hf_model:
        notice(f"  It runs as {class_name(arch)}, without Pretrainer's fast paths.")
    if arch.finetuning.trainable != "all":
        parts = ["adapters"] * bool(arch.finetuning.lora) + [
            arch.finetuning.trainable.replace("_", " ")
        ]
        notice(f"  Only its {' and '.join(dict.fromkeys(parts))} are trained.")
    if (labels := arch.head.labels) and arch.head.problem != "regression":
        notice(
            f"  {len(labels):,} classes: {', '.join(labels[:12])}" + ", ..." * (len(labels) > 12)
        )
    if reason := why_no_hf_class(arch):
        notice(f"  transformers has no class for {reason}, so only Pretrainer will load the model.")


def announce(trainer: Trainer, inputs: PreparedData, hardware: Hardware) -> None:
    config, model, batches = trainer.config, trainer.model, trainer.batches
    train, kernels, order = config.train, model.kernels, batches.order
    examples, length = train.steps * train.batch_size, batches.work.tokens
    _announce_model(model.arch, trainer.parallel_model.num_parameters)
    notice(
        f"Run: {config.objective.name}, {counted(train.steps, 'step')} of {train.batch_size} x "
        f"{'' if batches.objective.fixed_length else 'about '}{length:.0f} tokens "
        f"({quantity(examples * length)} tokens, {examples / batches.examples:.2f} epochs), "
        f"{config.optim.name} at {config.optim.lr:g}, {config.optim.schedule} schedule"
    )
    choices = [train.precision, "compiled" if kernels.compile else "not compiled"]
    choices += [f"{kernels.matmul} products"] * (kernels.matmul != "torch")
    choices += ["kernels in C"] * (kernels.native and not model.arch.hf_model)
    choices += ["activation checkpointing"] * kernels.recompute
    choices += [f"micro-batch {train.micro_batch_size}"]
    if hardware.device.type == "cuda" and train.deterministic:
        choices += ["deterministic kernels"]
    notice(f"Device: {hardware.name}; {', '.join(choices)}")
    flops, basis = hardware.peak_flops()
    notice(f"  MFU is a share of {basis}, {flops / 1e12:.3g} TFLOP/s for each rank.")
    parts = zip(inputs.train, order.sizes, order.drawn(examples), batches.workloads, strict=True)
    for part, size, drawn, work in parts:
        name, epochs = part.located.corpus.path, drawn / size
        if len(inputs.train) > 1:
            share = drawn * work.tokens / (examples * length)
            notice(f"  {name}: {share:.1%} of the tokens, {epochs:.2f} epochs")
        if epochs > most_epochs(config) + 1:
            notice(f"Warning: {name} is repeated {epochs:.0f} times, so the model may memorise it.")
