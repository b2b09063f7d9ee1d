"""The KV cache for generation."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values, (batch, heads, capacity, head_dim), allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        # For cross-attention. It is the same for all beams of a prompt, so it is never reordered.
        self.cross_kv: tuple[Tensor, Tensor] | None = None
        self._buffers: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the keys and values of new tokens, and return those of all tokens so far."""
        batch, heads, count, head_dim = keys.shape
        if not self._buffers:
            shape = batch, heads, self.capacity, head_dim
            self._buffers = [keys.new_empty(shape), keys.new_empty(shape)]
        start = self.length
        self.length += count
        for buffer, new in zip(self._buffers, (keys, values), strict=True):
            buffer[:, :, start : self.length] = new
        return self._buffers[0][:, :, : self.length], self._buffers[1][:, :, : self.length]

    def reorder(self, rows: Tensor) -> None:
        """Replace row `i` with a copy of row `rows[i]`, for beam search."""
        for buffer in self._buffers:
            buffer[:, :, : self.length] = buffer[rows, :, : self.length]
