"""The models and batches that every side of the speed comparison trains, and their FLOPs."""

from dataclasses import dataclass, replace

LEARNING_RATE = 1e-4  # constant, and low enough to need no warm-up
BETAS = (0.9, 0.95)
ADAM_EPS = 1e-8
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
INIT_STD = 0.02
TINY_VOCAB_SIZE = 512


@dataclass(frozen=True)
class Workload:
    family: str  # "gpt2", "llama", "qwen3" or "qwen3_moe"
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    ffn_size: int
    vocab_size: int
    tie_embeddings: bool
    seq_len: int
    batch_size: int
    micro_batch_size: int
    experts: int = 0  # each of `ffn_size`
    active_experts: int = 1

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def flops_per_token(self) -> int:
        """The model FLOPs of a forward and backward pass, as in PaLM (Chowdhery et al., 2022).

        That is 6 for each weight of a matmul, and attention in full although it is causal.
        """
        attention = 2 * self.hidden_size * (self.heads + self.kv_heads) * self.head_size
        ffn = (2 if self.family == "gpt2" else 3) * self.hidden_size * self.ffn_size
        ffn = self.active_experts * ffn + self.experts * self.hidden_size  # with any router
        weights = self.layers * (attention + ffn) + self.vocab_size * self.hidden_size
        return 6 * weights + 12 * self.layers * self.hidden_size * self.seq_len

    def tiny(self) -> "Workload":
        """Return the same kind of model at a size for a rehearsal on a CPU."""
        return replace(
            self,
            layers=2,
            hidden_size=64,
            heads=4,
            kv_heads=4 * self.kv_heads // self.heads,
            ffn_size=128,
            vocab_size=TINY_VOCAB_SIZE,
            seq_len=32,
            batch_size=4,
            micro_batch_size=2,
            experts=min(self.experts, 4),
            active_experts=min(self.active_experts, 2),
        )

    def dense(self) -> "Workload":
        """Return the dense model that has a mixture's active parameters."""
        ffn_size = self.active_experts * self.ffn_size
        return replace(self, family="qwen3", ffn_size=ffn_size, experts=0, active_experts=1)


# The most valuable first. The micro-batches are chosen so that every side fits in 80 GB.
WORKLOADS = {
    "1b": Workload(  # Llama 3.2 1B
        family="llama",
        layers=16,
        hidden_size=2048,
        heads=32,
        kv_heads=8,
        ffn_size=8192,
        vocab_size=128_256,
        tie_embeddings=True,
        seq_len=4096,
        batch_size=8,
        micro_batch_size=4,
    ),
    "7b-8-layers": Workload(  # a quarter of Llama 2 7B's blocks
        family="llama",
        layers=8,
        hidden_size=4096,
        heads=32,
        kv_heads=32,
        ffn_size=11008,
        vocab_size=32_000,
        tie_embeddings=False,
        seq_len=4096,
        batch_size=8,
        micro_batch_size=4,
    ),
    "124m": Workload(  # GPT-2 small
        family="gpt2",
        layers=12,
        hidden_size=768,
        heads=12,
        kv_heads=12,
        ffn_size=3072,
        vocab_size=50_304,
        tie_embeddings=True,
        seq_len=1024,
        batch_size=128,
        micro_batch_size=32,
    ),
    "experts": Workload(  # a quarter of OLMoE's blocks, with Qwen3's attention
        family="qwen3_moe",
        layers=4,
        hidden_size=2048,
        heads=16,
        kv_heads=16,
        ffn_size=1024,
        vocab_size=50_304,
        tie_embeddings=False,
        seq_len=4096,
        batch_size=8,
        micro_batch_size=4,
        experts=64,
        active_experts=8,
    ),
}
# One rank's share of the recipe `llama-7b`, for a peer. A larger micro-batch would not fit.
LLAMA_7B_RANK = replace(WORKLOADS["7b-8-layers"], layers=32, micro_batch_size=2)
LLAMA_7B_RANKS = 8
