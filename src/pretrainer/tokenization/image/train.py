"""Training a VQGAN on pixel error and, late in a long run, against a patch discriminator."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrainer.core.console import Progress
from pretrainer.tokenization.image.vqgan import Vqgan, normalize_pixels

LR = 1e-3
WARMUP_STEPS = 20
COMMITMENT_WEIGHT = 0.25
ADVERSARIAL_WEIGHT = 0.02
DISCRIMINATOR_START = (
    2000  # a step; until reconstructions are good, a discriminator only adds noise
)
EMA_DECAY = 0.95  # for the codebook's moving averages


class _EmaCodebook:
    """Updates each codebook entry in place to the moving average of the vectors assigned to it."""

    def __init__(self, entries: Tensor, generator: torch.Generator) -> None:
        self.entries = entries
        self.generator = generator
        self.counts = entries.new_zeros(len(entries), 1)

    def restart_unused(self, vectors: Tensor) -> None:
        """Move the entries that are hardly used onto randomly chosen `vectors`."""
        picks = torch.randint(len(vectors), (len(self.entries),), generator=self.generator)
        unused = self.counts <= 0.02 * self.counts.mean()
        self.entries.copy_(torch.where(unused, vectors[picks.to(vectors.device)], self.entries))
        self.counts = torch.where(unused, 0.2 * self.counts.mean(), self.counts)

    def update(self, vectors: Tensor, tokens: Tensor) -> None:
        members = F.one_hot(tokens, len(self.entries)).to(vectors.dtype).T
        sums = EMA_DECAY * self.counts * self.entries + members @ vectors
        self.counts = EMA_DECAY * self.counts + members.sum(1, keepdim=True)
        self.entries.copy_(torch.where(self.counts > 0, sums / self.counts, self.entries))


class _Discriminator:
    """A small convolutional network that scores each patch as real or reconstructed."""

    def __init__(self, channels: int, device: torch.device) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in ((channels, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.LeakyReLU(0.2)]
        self.net = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, 1, 1)).to(device)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 2e-4, (0.5, 0.9))

    def loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """Train the discriminator one step on the hinge loss, and return the generator's loss."""
        self.optimizer.zero_grad()
        hinges = F.relu(1 - self.net(real)) + F.relu(1 + self.net(fake.detach()))
        hinges.mean().backward()
        self.optimizer.step()
        return -self.net(fake).mean()


@torch.enable_grad()
def train_vqgan(
    vqgan: Vqgan, batch: Callable[[int], Tensor], steps: int, generator: torch.Generator
) -> None:
    """Train `vqgan` in place. `batch(step)` returns the uint8 pixels for that step."""
    weights = [w.requires_grad_() for w in vqgan.weights.values() if w is not vqgan.codebook]
    optimizer = torch.optim.AdamW(weights, LR, (0.9, 0.95), weight_decay=0.0, fused=True)
    codebook = _EmaCodebook(vqgan.codebook, generator)
    device = vqgan.codebook.device
    discriminator = _Discriminator(vqgan.channels, device)
    with Progress("Training the image tokenizer", steps) as progress:
        for step in range(steps):
            real = normalize_pixels(batch(step).to(device))
            latents = vqgan.encode_latents(real)
            vectors = latents.detach().movedim(1, -1).flatten(0, 2)
            if step < 0.8 * steps:
                codebook.restart_unused(vectors)
            tokens = vqgan.quantize(latents.detach())
            quantized = vqgan.codebook[tokens].movedim(-1, 1)
            # The straight-through estimator passes the gradient around the quantisation.
            fake = vqgan.decode_latents(latents + (quantized - latents).detach())
            error = F.mse_loss(fake, real)
            loss = error + COMMITMENT_WEIGHT * F.mse_loss(latents, quantized)
            if step >= DISCRIMINATOR_START:
                loss = loss + ADVERSARIAL_WEIGHT * discriminator.loss(real, fake)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            lr_factor = min((step + 1) / WARMUP_STEPS, 1, 2 - 2 * step / steps)
            optimizer.param_groups[0]["lr"] = LR * lr_factor
            optimizer.step()
            codebook.update(vectors, tokens.flatten())
            progress.update(step + 1, f"error {error.item() ** 0.5 / 2:.1%}")
    for weight in weights:
        weight.requires_grad_(False)
