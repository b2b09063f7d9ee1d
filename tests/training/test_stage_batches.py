"""The batches of a run with stages, on corpora in which no word occurs twice."""

import random
from collections import Counter
from itertools import count, pairwise

import numpy as np
import pytest

from pretrainer.core.errors import UserError
from pretrainer.data.sampling.shuffle import Shuffler
from pretrainer.nn.config import IGNORE
from pretrainer.training.inputs.corpora import prepare_data
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.hardware import find_hardware
from pretrainer.training.planning.resolve import plan_for_data
from pretrainer.training.planning.stages import replan

from support import succeed, thorough, tiny

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = 3000  # in each corpus. The word w7 has the id 7


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three corpora, whose documents count up through the ids from 4,000, 8,000 and 12,000."""
    folder, rng = tmp_path_factory.mktemp("words"), random.Random(0)
    words = [f"w{number}" for number in range(len(SPECIAL), 12_000 + WORDS + 200)]
    (folder / "vocab.txt").write_text("\n".join(SPECIAL + words) + "\n")
    for name, first in zip("abc", (4_000, 8_000, 12_000), strict=True):
        numbers, documents = count(first), []
        while sum(len(text.split()) for text in documents) < WORDS:
            lengths = [rng.randint(1, 12) for _ in range(rng.choice([2, 3, 15]))]
            lines = (" ".join(f"w{next(numbers)}" for _ in range(n)) for n in lengths)
            documents.append("\n".join(lines))
        (folder / f"{name}.txt").write_text("\n\n".join(documents) + "\n")
    (folder / "valid.txt").write_text("w10 w11\nw12 w13\n\nw14 w15\nw16\n")
    return folder


def tokenizer_keys(folder):
    return [f"tokenizer.path={folder}/vocab.txt", "tokenizer.kind=bert"]


class Run:
    """A planned run, without a model."""

    def __init__(self, folder, names, *overrides):
        paths = ", ".join(name if "{" in name else f"{folder}/{name}.txt" for name in names)
        keys = [f"data.train=[{paths}]", f"data.valid={folder}/valid.txt", *tiny(*overrides)]
        keys = [key for key in keys if "vocab_size" not in key]
        config = load_config(None, [*tokenizer_keys(folder), *keys])
        self.data = prepare_data(config)
        plan = plan_for_data(config, self.data, find_hardware(config.train))
        self.follow(plan.config, plan.timeline)

    def follow(self, config, timeline):
        self.config, self.timeline, self.steps = config, timeline, config.train.steps
        self.sampler = self.data.batch_sampler(config)
        self.sampler.follow(timeline)
        return self

    def continues(self, parent, step, new_stages=False):
        return self.follow(*replan(self.config, self.data, parent.timeline, step, new_stages))

    def rows(self, first=1, last=None):
        """Return the words that each example of some steps trains on."""
        rows = []
        for step in range(first, (last or self.steps) + 1):
            for example in map(self.sampler.example, self.sampler.positions(step)):
                ids = example["labels"]
                if self.config.objective.name != "lm":
                    ids = np.where(ids == IGNORE, example["inputs"], ids)
                rows.append(ids[ids >= len(SPECIAL)].tolist())
        return rows

    def words(self, source=0):
        store = self.data.datasets[source].texts
        return set(store.read(0, store.tokens).tolist())


def of_source(rows, source):
    return [row for row in rows if row and row[0] // 4_000 == source + 1]


def assert_epochs(rows, words, epochs, wrapped=0):
    """Check that each of the first `epochs` has every word once.

    One packed example in an epoch is filled up from the first `wrapped` words of the corpus.
    """
    rows = iter(rows)
    for _ in range(epochs):
        seen = Counter()
        while len(seen) < len(words):
            seen.update(next(rows))
        assert seen.keys() == words
        assert all(times == 1 or word < min(words) + wrapped for word, times in seen.items())


def test_each_source_goes_on_where_it_stopped(folder):
    stages = (
        "stages=[{until: 0.25, weights: [3, 1, 0]}, {until: 0.5, weights: [0, 1, 0], "
        "batch_size: 3}, {weights: [1, 3, 4], batch_size: 8}]"
    )
    run = Run(folder, "abc", stages, "train.steps=120")
    shares = {(1, 30): [90, 30, 0], (31, 60): [0, 90, 0], (61, 120): [60, 180, 240]}
    for (first, last), expected in shares.items():
        rows = run.rows(first, last)
        assert [len(of_source(rows, source)) for source in range(3)] == expected
        assert run.sampler.examples_per_source(first, last) == expected
    plain = Run(folder, "abc", "train.steps=300").rows()
    for source in range(3):
        rows = of_source(run.rows(), source)
        assert rows == of_source(plain, source)[: len(rows)]
        assert_epochs(rows, run.words(source), 1, wrapped=32)


def test_a_run_without_stages_has_the_order_of_one_mixture(folder):
    entries = [f"{{path: {folder}/{x}.txt, weight: {w}}}" for x, w in (("a", 0.3), ("b", 0.7))]
    run = Run(folder, entries, "train.steps=60", "train.seed=5")
    sources = run.sampler.sources
    order = Shuffler(list(map(len, sources)), [0.3, 0.7], 5)
    windows = [sources[source][index].tokens[1:] for source, index in map(order, range(240))]
    assert run.rows() == [x[x >= len(SPECIAL)].tolist() for x in windows]
    stages = "stages=[{until: 0.31, batch_size: 3}, {weights: [3, 7], batch_size: 5}]"
    assert Run(folder, entries, "train.steps=60", "train.seed=5", stages).rows()[:240] == run.rows()


@pytest.mark.parametrize(
    ("objective", "lengths"),
    [
        ("lm", (16, 64, 32)),
        ("lm", (48, 64, 21)),
        ("lm objective.full_sentences=false", (64, 17, 48)),
        ("mlm", (16, 64, 27)),
        ("mlm objective.full_sentences=true", (16, 64, 27)),
        ("albert objective.short_seq_prob=0", (19, 64, 32)),
        *thorough(
            ("lm data.shuffle=false", (48, 64, 21)),
            ("lm data.isolate_documents=false", (64, 16, 48)),
            ("mlm data.shuffle=false", (64, 16, 27)),
        ),
    ],
)
def test_no_token_is_repeated_or_lost_when_the_length_changes(folder, objective, lengths):
    stages = "stages=[{{until: 0.15, seq_len: {}}}, {{until: 0.55, seq_len: {}}}, {{seq_len: {}}}]"
    keys = f"objective={objective}".split()
    run = Run(folder, "ab", *keys, stages.format(*lengths), "train.epochs=2.6")
    packed = run.sampler.objective.fixed_length
    for source in range(2):
        assert_epochs(of_source(run.rows(), source), run.words(source), 2, 64 if packed else 0)
    for (phase, _), length in zip(run.timeline.spans(run.steps), lengths, strict=True):
        (batch,) = run.sampler.load(phase.start, 4, fixed=True)
        assert batch["inputs"].shape == (4, length)
        assert not packed or run.sampler.counts([batch])["tokens"] == 4 * length


def test_a_length_may_change_at_any_point_of_an_epoch(folder):
    """The epoch's last examples, which join the ends of several lanes, are the hard part."""
    first = Run(folder, "a", "stages=[{until: 0.5, seq_len: 21}, {}]", "train.steps=2")
    size = len(first.sampler.cut(21).sources[0])
    for step in (*range(size - 18, size + 2, 3), size):
        phases = zip(first.timeline.phases, (1, step + 1), strict=True)
        phases = tuple(phase.replace(start=start, batch_size=1) for phase, start in phases)
        first.follow(first.config, first.timeline.replace(phases=phases))
        assert_epochs(first.rows(1, step + 120), first.words(), 2, wrapped=32)


def test_examples_of_other_lengths_are_running_text_from_all_over_the_corpus(folder):
    stages = "stages=[{until: 0.5, seq_len: 48}, {seq_len: 64}]"
    run = Run(folder, "a", stages, "train.steps=10")
    rows = run.rows()
    assert all(b == a + 1 for row in rows for a, b in pairwise(row))
    assert len({(row[0] - 4_000) * 4 // WORDS for row in rows[:12]}) >= 4
    assert rows != Run(folder, "a", stages, "train.steps=10", "train.seed=1").rows()


def test_joined_ends_have_true_targets_and_do_not_attend_to_each_other(folder):
    run = Run(folder, "a", "stages=[{until: 0.3, seq_len: 21}, {}]", "train.epochs=1")
    seams = 0
    for position in range(run.sampler.positions(run.steps).stop):
        example = run.sampler.example(position)
        inputs, labels = example["inputs"], example["labels"]
        words = (inputs >= len(SPECIAL)) & (labels >= len(SPECIAL))
        assert (labels[words] == inputs[words] + 1).all()
        for index in np.flatnonzero((labels[:-1] != inputs[1:]) & (labels[:-1] != IGNORE)) + 1:
            assert example["documents"][index] > example["documents"][index - 1]
            assert example["positions"][index] == 0
            seams += 1
    assert seams


@pytest.mark.parametrize("objective", ["bert", *thorough("bart", "gsg", "bilm")])
def test_other_objectives_on_running_text_take_stages_of_length(folder, objective):
    stages = "stages=[{until: 0.4, seq_len: 19}, {}]"
    run = Run(folder, "a", f"objective={objective}", stages, "train.epochs=1.1")
    for step in range(1, run.steps + 1):
        (batch,) = run.sampler.load(step, 4, fixed=True)
        assert batch["inputs"].shape[1] == run.timeline.phase(step).seq_len


def test_weights_are_shares_of_the_tokens_at_each_length(folder):
    short = folder / "short.txt"
    short.write_text("\n\n".join(f"w{x} w{x + 1}\nw{x + 2}" for x in range(8_000, 11_000, 3)))
    stages = "stages=[{until: 0.5, weights: [3, 1], seq_len: 64}, {weights: [1, 3], seq_len: 16}]"
    run = Run(folder, ["a", "short"], "objective=mlm", stages, "train.steps=200")
    for steps, share in (((1, 100), 0.75), ((101, 200), 0.25)):
        rows = run.rows(*steps)
        tokens = [sum(len(row) + 2 for row in of_source(rows, source)) for source in range(2)]
        assert tokens[0] / sum(tokens) == pytest.approx(share, abs=0.04)


def test_a_stage_of_longer_chunks_does_not_start_with_the_rests_of_short_ones(folder):
    (folder / "long.txt").write_text(" ".join(f"w{x}" for x in range(4_000, 15_000)))
    stages = "stages=[{until: 0.75, seq_len: 7}, {seq_len: 18}]"
    rows = Run(folder, ["long"], "objective=mlm", stages, "train.steps=40").rows(31)
    assert sum(len(row) == 16 for row in rows) > 0.8 * len(rows)


def test_a_far_step_is_found_without_the_steps_before_it(folder):
    stages = "stages=[{until: 0.5, weights: [1, 0], seq_len: 24}, {weights: [1, 1]}]"
    run = Run(folder, "ab", stages, "train.steps=1e13")
    rows = run.rows(10**13, 10**13)
    assert [len(of_source(rows, source)) for source in range(2)] == [2, 2]


@pytest.mark.parametrize("budget", ["train.tokens=20000", "train.epochs=3"])
def test_until_and_the_schedule_are_shares_of_the_budget(folder, budget):
    stages = "stages=[{until: 0.75, batch_size: 2, seq_len: 16}, {batch_size: 8}]"
    run = Run(folder, "ab", stages, budget, "optim.decay=0.25", "optim.warmup=0.1")
    tokens = [run.sampler.load(step, 8)[0]["inputs"].size for step in range(1, run.steps + 1)]
    wanted = 20_000 if "tokens" in budget else 3 * sum(x.positions for x in run.sampler.sources)
    assert wanted <= sum(tokens) < 1.01 * wanted + 8 * 32
    boundary = tokens.index(8 * 32)
    assert sum(tokens[:boundary]) == pytest.approx(0.75 * wanted, rel=0.01)
    optim = run.config.optim
    assert (1 - optim.decay) * run.steps == pytest.approx(boundary, abs=6)
    assert optim.warmup * run.steps * 2 * 16 == pytest.approx(0.1 * wanted, rel=0.02)
    again = Run(folder, "ab", "train.steps=1").follow(
        *replan(run.config, run.data, run.timeline, 1)
    )
    assert again.timeline == run.timeline and again.config == run.config


def test_an_auto_batch_keeps_its_tokens_in_a_shorter_stage(folder):
    stages = "stages=[{until: 0.5}, {seq_len: 128}]"
    run = Run(folder, "a", stages, "train.batch_size=auto", "train.steps=10")
    short, long = run.timeline.phases
    assert (short.seq_len, long.seq_len, run.config.data.seq_len) == (32, 128, 128)
    assert short.batch_size == 4 * long.batch_size


def test_an_entry_with_no_weight_of_its_own_is_read_if_a_stage_uses_it(folder):
    weights = zip("abc", (0, 1, 0), strict=True)
    entries = [f"{{path: {folder}/{name}.txt, weight: {weight}}}" for name, weight in weights]
    run = Run(folder, entries, "stages=[{until: 0.5}, {weights: [0, 1, 1]}]", "train.steps=10")
    assert len(run.data.train) == 2
    for steps, expected in (((1, 5), [0, 20, 0]), ((6, 10), [0, 10, 10])):
        assert [len(of_source(run.rows(*steps), source)) for source in range(3)] == expected


def test_a_saved_mixture_takes_a_weight_for_itself_or_for_each_corpus(folder, tmp_path):
    keys = [f"data.train=[{folder}/a.txt, {folder}/b.txt]", f"data.valid={folder}/valid.txt"]
    succeed("prepare", *keys, *tokenizer_keys(folder), "--save", tmp_path / "ab")
    saved = f"{{path: {tmp_path}/ab}}"
    for names, weights, expected in (
        ([saved], [3, 1], [30, 10, 0]),
        ([saved, "c"], [1, 1], [10, 10, 20]),
    ):
        rows = Run(folder, names, f"stages=[{{weights: {weights}}}]", "train.steps=10").rows()
        counts = [len(of_source(rows, source)) for source in range(3)]
        assert counts == pytest.approx(expected, abs=1)
    with pytest.raises(UserError, match=r"stages\[0\].weights: data.train has 1 entry with 2"):
        Run(folder, [saved], "stages=[{weights: [1, 1, 1]}]")


@pytest.mark.parametrize("lengths", ["", "seq_len: 21"])
def test_sources_may_be_added_dropped_reordered_and_brought_back(folder, lengths):
    parent = Run(folder, "ab", f"stages=[{{until: 0.5, {lengths}}}, {{}}]", "train.steps=20")
    child = Run(folder, "cb", "train.steps=30", "train.batch_size=3").continues(parent, 12)
    grandchild = Run(folder, "bca", "train.steps=130").continues(child, 25)
    assert grandchild.timeline.starts == (1, 11, 13, 26)
    rows = parent.rows(1, 12) + child.rows(13, 25) + grandchild.rows(26)
    assert not of_source(child.rows(13, 25), 0)
    for source, index in enumerate((2, 0, 1)):
        assert_epochs(of_source(rows, source), grandchild.words(index), 1, wrapped=32)
    reordered = Run(folder, "ba", f"stages=[{{until: 0.5, {lengths}}}, {{}}]", "train.steps=20")
    assert reordered.continues(parent, 5).timeline == parent.timeline


def test_a_longer_budget_moves_only_the_boundaries_that_lie_ahead(folder):
    stages = "stages=[{until: 0.25, seq_len: 16}, {until: 0.75, batch_size: 2}, {weights: [1, 1]}]"
    parent = Run(folder, "ab", stages, "train.steps=20")
    for step, starts in ((4, (1, 11, 31)), (5, (1, 6, 31)), (20, (1, 6, 16))):
        longer = Run(folder, "ab", stages, "train.steps=40").continues(parent, step)
        assert longer.timeline.starts == starts
        assert [round(x.until * 40) + 1 for x in longer.config.stages[:2]] == list(starts[1:])
        assert longer.rows(1, step) == parent.rows(1, step)
        words = [word for row in longer.rows() for word in row]
        assert len(words) == len(set(words))


def test_batches_that_are_left_out_are_not_trained_on(folder):
    stages = "stages=[{until: 0.5, weights: [3, 1], seq_len: 16}, {batch_size: 2}]"
    parent, child = (Run(folder, "ab", stages, "train.steps=20") for _ in range(2))
    child.follow(parent.config, parent.timeline.without_batches(7, 8).without_batches(3, 4))
    assert child.rows(1, 6) == parent.rows(1, 2) + parent.rows(5, 6) + parent.rows(9, 10)
    child.follow(parent.config, parent.timeline.without_batches(9, 13))  # across a boundary
    words = [word for row in child.rows() + parent.rows(9, 13) for word in row]
    assert len(words) == len(set(words))
    assert sum(child.sampler.examples_per_source(1, 20)) == 10 * 4 + 10 * 2


def test_a_later_plan_that_makes_no_sense_is_refused(folder):
    parent = Run(folder, "a", "train.steps=20")
    for overrides, message in (
        (["stages=[{until: 0.8, seq_len: 16}, {}]"], r"stages\[0\].seq_len: the run began without"),
        (["stages=[{until: 0.4}, {batch_size: 2}]"], r"stages\[0\].until: the run has used 0.5"),
        (["train.steps=10"], "train.steps: the run has used 10 steps"),
    ):
        with pytest.raises(UserError, match=message):
            Run(folder, "a", "train.steps=20", *overrides).continues(parent, 10, new_stages=True)
