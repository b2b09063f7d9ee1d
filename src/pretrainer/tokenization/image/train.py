"""Training a VQGAN: on the pixels' error and, late in a long run, against a critic of patches."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.core.console import Progress
from pretrainer.tokenization.image.vqgan import Vqgan, signed

RATE, WARMUP = 1e-3, 20
COMMITMENT, CRITIC_WEIGHT = 0.25, 0.02
CRITIC_FROM = 2000  # steps. Before the reconstructions are good, a critic only adds noise
MEMORY = 0.95  # of the running means that the codes are


class _Means:
    """Keeps each code at the mean of its vectors, and moves an unused one onto a vector."""

    def __init__(self, table: Tensor, generator: torch.Generator) -> None:
        self.table, self.generator = table, generator
        self.counts = table.new_zeros(len(table), 1)

    def revive(self, vectors: Tensor) -> None:
        picks = torch.randint(len(vectors), (len(self.table),), generator=self.generator)
        unused = self.counts <= 0.02 * self.counts.mean()
        self.table.copy_(torch.where(unused, vectors[picks.to(vectors.device)], self.table))
        self.counts = torch.where(unused, 0.2 * self.counts.mean(), self.counts)

    def update(self, vectors: Tensor, codes: Tensor) -> None:
        members = F.one_hot(codes, len(self.table)).to(vectors.dtype).T
        sums = MEMORY * self.counts * self.table + members @ vectors
        self.counts = MEMORY * self.counts + members.sum(1, keepdim=True)
        self.table.copy_(torch.where(self.counts > 0, sums / self.counts, self.table))


class _Critic:
    def __init__(self, channels: int, device: torch.device) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in ((channels, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.LeakyReLU(0.2)]
        self.judge = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, 1, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.judge.parameters(), 2e-4, (0.5, 0.9))

    def loss(self, real: Tensor, made: Tensor) -> Tensor:
        """Take a step on the hinge loss, and return the decoder's."""
        self.optimizer.zero_grad()
        hinges = F.relu(1 - self.judge(real)) + F.relu(1 + self.judge(made.detach()))
        hinges.mean().backward()
        self.optimizer.step()
        return -self.judge(made).mean()


@torch.enable_grad()
def train_vqgan(
    vqgan: Vqgan, batch: Callable[[int], Tensor], steps: int, generator: torch.Generator
) -> None:
    """Change the weights in place. `batch` gives the pixels of each step."""
    weights = [x.requires_grad_() for x in vqgan.weights.values() if x is not vqgan.table]
    optimizer = torch.optim.AdamW(weights, RATE, (0.9, 0.95), weight_decay=0.0, fused=True)
    means, device = _Means(vqgan.table, generator), vqgan.table.device
    critic = _Critic(vqgan.channels, device)
    with Progress("Training the image tokenizer", steps) as progress:
        for step in range(steps):
            real = signed(batch(step).to(device))
            latents = vqgan.latents(real)
            vectors = latents.detach().movedim(1, -1).flatten(0, 2)
            if step < 0.8 * steps:
                means.revive(vectors)
            codes = vqgan.nearest(latents.detach())
            chosen = vqgan.table[codes].movedim(-1, 1)
            made = vqgan.images(latents + (chosen - latents).detach())
            error = F.mse_loss(made, real)
            loss = error + COMMITMENT * F.mse_loss(latents, chosen)
            if step >= CRITIC_FROM:
                loss = loss + CRITIC_WEIGHT * critic.loss(real, made)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.param_groups[0]["lr"] = RATE * min(
                (step + 1) / WARMUP, 1, 2 - 2 * step / steps
            )
            optimizer.step()
            means.update(vectors, codes.flatten())
            progress.update(step + 1, f"error {error.item() ** 0.5 / 2:.1%}")
    for weight in weights:
        weight.requires_grad_(False)
