"""Counts of an architecture's parameters and FLOPs, without building the model.

Biases, norm weights and other small parts are left out.
"""

from typing import NamedTuple

from pretrainer.models.architecture import Architecture


class Workload(NamedTuple):
    """The token counts of an average example, and any teacher that reads it too."""

    tokens: float  # without padding, and on both sides of an encoder-decoder
    decoded: float = 0.0  # the tokens that go through the decoder
    scored: float = 0.0  # predictions over the vocabulary
    teacher: Architecture | None = None


def _layer_parameters(arch: Architecture, attentions: int) -> int:
    """Count one dense block's parameters. A decoder block has two attention modules."""
    attention = arch.attention
    projections = 2 * (attention.num_heads + attention.num_kv_heads) * attention.head_dim
    return arch.hidden_size * attentions * projections + _mlp_parameters(arch)


def _mlp_parameters(arch: Architecture) -> int:
    return (3 if arch.ffn.gated else 2) * arch.hidden_size * arch.ffn.intermediate_size


def count_expert_parameters(arch: Architecture) -> int:
    """Count the parameters of all of a native model's experts, without their routers."""
    moe = arch.moe
    return len(arch.sparse_layers) * moe.num_experts * 3 * arch.hidden_size * moe.intermediate_size


def count_inactive_parameters(arch: Architecture) -> int:
    """Count the parameters of the experts that a token is not routed to."""
    if arch.hf_model:
        return arch.hf_model.num_inactive_parameters
    moe = arch.moe
    return count_expert_parameters(arch) * (moe.num_experts - moe.top_k) // max(1, moe.num_experts)


def parameter_counts(arch: Architecture, total: int) -> dict[str, int]:
    """Return the `total` parameters and those that one token uses, as results name them."""
    return {"parameters": total, "active_parameters": total - count_inactive_parameters(arch)}


def _block_matmuls(arch: Architecture) -> list[tuple[int, int]]:
    """Return the input and output size of each linear layer in an encoder block, but no experts."""
    hidden, attention, inner = arch.hidden_size, arch.attention, arch.ffn.intermediate_size
    queries, keys = (x * attention.head_dim for x in (attention.num_heads, attention.num_kv_heads))
    projections = [(hidden, queries), (hidden, keys), (hidden, keys), (queries, hidden)]
    if arch.moe.num_experts:
        return projections
    return projections + [(hidden, inner)] * (2 if arch.ffn.gated else 1) + [(inner, hidden)]


def _active_encoder_parameters(arch: Architecture) -> int:
    """Count the encoder's parameters that each token is multiplied by."""
    if arch.hf_model:
        active = arch.hf_model.num_block_parameters - arch.hf_model.num_inactive_parameters
        return active // (2 if arch.decoder_layers else 1)
    if arch.encoder == "transformer":
        router = arch.moe.num_experts * arch.hidden_size
        others = arch.layers * _layer_parameters(arch, attentions=1)
        others += len(arch.sparse_layers) * (router - _mlp_parameters(arch))
        return others + count_expert_parameters(arch) - count_inactive_parameters(arch)
    inputs = arch.embedding_size + (arch.layers - 1) * arch.hidden_size
    if arch.encoder == "gatedcnn":
        return 2 * arch.cnn.kernel_size * inputs * arch.hidden_size
    gates = {"rnn": 1, "gru": 3, "lstm": 4}[arch.encoder.removeprefix("bi")]
    directions = 2 if arch.is_bidirectional_rnn else 1
    return gates * arch.hidden_size * (inputs + arch.layers * arch.hidden_size // directions)


def count_block_parameters(arch: Architecture) -> int:
    """Count the parameters of all blocks, without the embeddings and the output head."""
    if arch.hf_model:
        return arch.hf_model.num_block_parameters
    encoder = _active_encoder_parameters(arch) // (arch.layers if arch.share_layers else 1)
    encoder += count_inactive_parameters(arch)
    second = count_block_parameters(arch.second) if arch.second else 0
    return encoder + second + arch.decoder_layers * _layer_parameters(arch, attentions=2)


def count_parameters(arch: Architecture) -> int:
    """Count the parameters of the blocks, the embeddings and the output head."""
    if arch.hf_model:
        return arch.hf_model.num_parameters
    rows = arch.vocab_size + (arch.second.vocab_size if arch.second else 0)
    if not arch.embedding.shared:
        rows += arch.output_vocab_size
    if "learned" in arch.positions.kinds:
        rows += arch.max_positions * (2 if arch.decoder_layers else 1)
    head = 0 if arch.head.tied else arch.output_vocab_size * (arch.head_input_size or 0)
    return count_block_parameters(arch) + rows * arch.embedding_size + head


def kept_matmul_outputs(arch: Architecture) -> int:
    """Count the features, for each token, that selective checkpointing keeps of a block's matmuls.

    See nn/selective_checkpoint.py.
    """
    return sum(outputs for inputs, outputs in _block_matmuls(arch) if outputs <= inputs)


def count_widening_parameters(arch: Architecture) -> int:
    """Count the parameters of the matmuls that selective checkpointing repeats for a token."""
    sizes = (inputs * outputs for inputs, outputs in _block_matmuls(arch) if outputs > inputs)
    active_experts = count_expert_parameters(arch) - count_inactive_parameters(arch)
    return arch.layers * sum(sizes) + active_experts


def trainable_fractions(arch: Architecture) -> tuple[float, float]:
    """Estimate the trained parameters, as fractions of the blocks and of the embeddings."""
    lora, trainable = arch.finetuning.lora, arch.finetuning.trainable
    adapters = 1.5 * lora.rank / arch.hidden_size if lora else 0.0
    if arch.moe.num_experts:  # experts get no adapters
        adapters *= 1 - count_expert_parameters(arch) / count_block_parameters(arch)
    return 1.0 if trainable == "all" else adapters, 0.0 if trainable == "adapters" else 1.0


def count_teacher_flops(work: Workload, full_attention: bool = False) -> float:
    """Count the operations of a teacher's forward pass, which are a third of training it."""
    if work.teacher is None:
        return 0.0
    return count_flops(work.teacher.merged, work._replace(teacher=None), full_attention) / 3


def count_flops(arch: Architecture, work: Workload, full_attention: bool = False) -> float:
    """Count an example's floating-point operations, in both passes and in any teacher.

    Causal attention counts half, unless `full_attention` asks for the convention of MFU.
    """
    if arch.second and arch.second.embedding.patches:
        patches = min(work.tokens, 1 + arch.second.embedding.patches.count)
        text_encoder = arch.with_settings(second=None)
        text = count_flops(text_encoder, Workload(work.tokens - patches), full_attention)
        return text + count_flops(arch.second, Workload(patches), full_attention)
    encoded = work.tokens - work.decoded
    inner_size = arch.attention.num_heads * arch.attention.head_dim
    causal = 2 if full_attention else 1  # of attention's two matmuls
    keys = encoded * (2 if arch.sees_ahead else causal) if arch.encoder == "transformer" else 0
    blocks = encoded * (_active_encoder_parameters(arch) + arch.layers * inner_size * keys)
    decoder_keys = causal * work.decoded + 2 * encoded
    decoder_layer = _layer_parameters(arch, attentions=2) + inner_size * decoder_keys
    blocks += work.decoded * arch.decoder_layers * decoder_layer
    head = work.scored * arch.output_vocab_size * (arch.head_input_size or 0)
    # A multiply-add is 2 FLOPs forward, 2 for the input's gradient and 2 for a trained weight's.
    trained_blocks, trained_head = trainable_fractions(arch)
    flops = (4 + 2 * trained_blocks) * blocks + (4 + 2 * trained_head) * head
    return flops + count_teacher_flops(work, full_attention)
