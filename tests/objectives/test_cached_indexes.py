"""Every objective gives the same examples from cached indexes, and then reads no record twice."""

import numpy as np
import pytest

from pretrainer.core.files import value_digest
from pretrainer.data.store import indexes
from pretrainer.objectives.config import OBJECTIVES, TASKS
from pretrainer.training.inputs.corpora import objective_class, prepare_data
from pretrainer.training.load_config import load_config

from support import corpus_for, tiny, with_thorough
from task_files import PROMPT, task_file

NAMES = [name for name in OBJECTIVES.names() if name not in ("tokenized", "distill")]
USUAL = ("bert", "mlm", "mt", "cls", "sft", "dpo", "classifier", "ner", "extractive_qa")


def start(keys):
    """Do with the data what a run does before its first step, and return the results."""
    config = load_config(None, keys)
    data = prepare_data(config, quiet=True)
    sampler = data.batch_sampler(data.with_options(config))
    objective = sampler.objective
    examples = [sampler.example(position) for position in range(min(sampler.num_examples, 30))]
    return {
        "sizes": [(part.tokens, part.bytes, part.fingerprint) for part in data.datasets],
        "seq_len": objective_class(config).auto_seq_len(8, data.datasets),
        "too_long": data.check(objective),
        "valid": [len(objective.validation_source(part)) for part in data.held_out(objective)],
        "epoch": sampler.num_examples,
        "examples": [{k: np.asarray(v).tolist() for k, v in x.items()} for x in examples],
    }


def keys_for(name):
    corpus = task_file(name) if name in TASKS else corpus_for(name)
    extra = {"prompt": PROMPT, "sft": ["objective.packing=true"]}.get(name, [])
    keys = [f"objective={name}", f"data.train={corpus}", "train.batch_size=1", *extra]
    return tiny(*keys, "data.seq_len=24", "data.long_records=truncate")


@pytest.mark.parametrize("name", with_thorough(NAMES, set(NAMES) - set(USUAL)))
def test_a_second_start_makes_no_pass_over_the_records(name, empty_cache, monkeypatch):
    keys = keys_for(name)
    in_memory = start(keys)
    assert not (empty_cache / "indexes").exists()
    monkeypatch.setattr(indexes, "MIN_CACHED_ROWS", 0)
    monkeypatch.setattr(indexes, "BLOCK_ROWS", 7)
    assert start(keys) == in_memory
    blocks = []
    monkeypatch.setattr(indexes, "limit_resident_pages", lambda: blocks.append(1))
    assert start(keys) == in_memory and not blocks


def test_a_fold_has_the_fingerprint_that_stopped_runs_have_stored(monkeypatch):
    monkeypatch.setattr(indexes, "BLOCK_ROWS", 7)
    (corpus,) = prepare_data(load_config(None, keys_for("text2text")), quiet=True).train
    for rows in ([], [3], [0, 2, *range(5, 30)]):
        part = corpus.main.subset(np.array(rows, np.int64))
        assert part.fingerprint == value_digest(corpus.main.fingerprint, part.rows.tolist())
        texts = [[*part.token_ids(n), part.target(n)] for n in range(len(part))]
        assert part.tokens == sum(len(ids) for record in texts for ids in record)
