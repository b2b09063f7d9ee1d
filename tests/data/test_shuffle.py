"""The shuffled order of examples, and the mixing of weighted corpora."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrainer.data.sampling.shuffle import Shuffler, permute


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_each_position_is_equally_likely():
    counts = Counter(permute(0, 10, key) for key in range(5000))
    assert all(400 < counts[position] < 600 for position in range(10))


def test_each_epoch_is_a_new_permutation_of_every_source():
    order = Shuffler([30, 7, 13], None, seed=0)
    epochs = [[order(50 * epoch + index) for index in range(50)] for epoch in range(3)]
    everything = [(source, index) for source, n in enumerate([30, 7, 13]) for index in range(n)]
    assert all(sorted(epoch) == everything for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]
    assert epochs[0] == [Shuffler([30, 7, 13], None, seed=0)(index) for index in range(50)]
    assert epochs[0] != [Shuffler([30, 7, 13], None, seed=1)(index) for index in range(50)]


@pytest.mark.parametrize("start", [0, 17, 10**15])
def test_weights_hold_in_every_stretch_of_a_run(start):
    order = Shuffler([5, 10**12, 40], [0.5, 0.3, 0.2], seed=0)
    assert Counter(order(start + index)[0] for index in range(100)) == {0: 50, 1: 30, 2: 20}
