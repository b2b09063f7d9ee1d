"""Packed windows match a plain concatenation, and read few pages of the index."""

import numpy as np
import pytest

from pretrainer.data.sampling.windows import DOCUMENTS_PER_PAGE, PackedWindows


class PageCountingStore:
    """A store whose token ids equal their positions. It records which index pages are read."""

    def __init__(self, lengths):
        self._offsets = np.concatenate([[0], np.cumsum(lengths)])
        self.offsets, self.tokens, self.pages = self, int(self._offsets[-1]), set()

    def __len__(self):
        return len(self._offsets) - 1

    def __getitem__(self, key):
        first, last = (key.start, key.stop - 1) if isinstance(key, slice) else (key, key)
        self.pages |= {*range(first // DOCUMENTS_PER_PAGE, last // DOCUMENTS_PER_PAGE + 1)}
        return self._offsets[key]

    def read(self, start, stop):
        return np.arange(start, stop)


@pytest.mark.parametrize("end", [-1, -2])
@pytest.mark.parametrize(
    "lengths",
    [[9], [0, 0, 3, 0, 40, 1], [0] * 3000 + [20_000] + [1] * 3000, list(range(40)) * 30],
    ids=["one", "empty", "lopsided", "many"],
)
def test_windows_are_cut_from_the_documents_end_to_end(lengths, end):
    store, stream = PageCountingStore(lengths), []
    for document in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
        stream += [-1, *document] + ([end] if end != -1 else [])
    windows = PackedWindows(store, 37, -1, end)
    ring = np.resize(stream, len(windows) * 37 + 1)
    for index in range(len(windows)):
        expected = ring[37 * index : 37 * index + 38]
        assert windows[index].tokens.tolist() == expected.tolist()
        assert windows[index].starts_document.tolist() == (expected == -1).tolist()


def test_a_window_reads_few_pages_beyond_those_that_all_windows_share():
    rng = np.random.default_rng(0)
    store = PageCountingStore(rng.lognormal(6, 1.2, 2**22).astype(np.int64))
    windows, read = PackedWindows(store, 1024, 0, 0), []
    for index in rng.integers(len(windows), size=300).tolist():
        store.pages = set()
        windows[index]
        read.append(store.pages)
    shared = set(range(0, 2**22 // DOCUMENTS_PER_PAGE + 1, 2**18 // DOCUMENTS_PER_PAGE))
    # Neighbouring pages count once, since a disk reads ahead. Bisection would need about eight.
    runs = [len({page for page in pages - shared if page - 1 not in pages}) for pages in read]
    assert np.mean(runs) < 3
