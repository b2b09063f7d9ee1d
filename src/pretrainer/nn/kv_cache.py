"""Keys and values of earlier tokens, kept during generation."""

from torch import Tensor


class LayerCache:
    """One layer's keys and values, (batch, heads, capacity, head_width), allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.memory: tuple[Tensor, Tensor] | None = None  # of the source; one prompt's beams agree
        self._stores: list[Tensor] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new tokens and return everything so far."""
        batch, heads, count, width = keys.shape
        if not self._stores:
            self._stores = [keys.new_empty(batch, heads, self.capacity, width) for _ in range(2)]
        start, self.length = self.length, self.length + count
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[:, :, start : self.length] = new
        return self._stores[0][:, :, : self.length], self._stores[1][:, :, : self.length]

    def select(self, rows: Tensor) -> None:
        """Make each row a copy of the row that `rows` names, as beam search needs."""
        for store in self._stores:
            store[:, :, : self.length] = store[rows, :, : self.length]
