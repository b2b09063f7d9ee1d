"""A layout that cannot work is refused before launch, and each fix that the error offers works."""

import json
import random
import re
from pathlib import Path

import pytest

from pretrainer.core.errors import UserError
from pretrainer.parallel.config import ParallelConfig, ParallelDims, build_parallel_dims
from pretrainer.training.load_config import load_config
from pretrainer.training.planning.parallel_checks import LayoutRules, check_config

from support import arch_of, command, refused, thorough, tiny, train_args


def keys(layout):
    return [key if "." in key else f"parallel.{key}" for key in layout.split()]


@pytest.fixture
def no_launch(monkeypatch):
    monkeypatch.setattr("pretrainer.parallel.spawn.run_ranks", None)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("processes=4 tensor=3", "3 does not divide 4 ranks. Set parallel.tensor=2."),
        ("processes=6 tensor=2 pipeline=2", "2 does not divide the 3 groups that 6 ranks leave"),
        ("tensor=2", "does not divide 1 rank. Set parallel.tensor=1, or run 2 ranks."),
        ("processes=4 tensor=4", "does not divide model.heads=2. Set parallel.tensor=2."),
        ("processes=3", "3 data-parallel ranks. Set train.batch_size=3, or set train.batch_size=6"),
        ("processes=3 pipeline=3", "3 stages need as many layers, and the model has 2"),
        ("processes=2 tensor=2 model.heads=auto model.width=192", "does not divide model.heads=3"),
        ("processes=4 context=3", "3 does not divide 4 ranks. Set parallel.context=2."),
        ("processes=4 tensor=2 context=2", "2 x parallel.tensor=2 does not divide model.heads=2"),
        ("processes=2 tensor=2 model.kv_heads=1", "does not divide model.kv_heads=1"),
        ("processes=2 tensor=2 objective.name=mlm", "is not a causal Transformer"),
        ("processes=2 context=2 objective.name=mlm", "is not a causal Transformer"),
        ("processes=2 tensor=2 objective.name=simcse", "compares the examples of all ranks"),
        ("processes=2 context=2 objective.name=simcse", "compares the examples of all ranks"),
        ("processes=2 context=2 objective.name=s2t", "embeds image patches or speech"),
        ("pipeline_chunks=2", "no pipeline to interleave. Set parallel.pipeline_chunks=1."),
        ("processes=2 pipeline=2 pipeline_chunks=2", "pipeline_chunks: 4 stages need as many"),
        (
            "processes=2 pipeline=2 pipeline_chunks=2 model.layers=4 train.batch_size=5",
            "equal rounds of 2 or more. Set train.batch_size=4, or set train.batch_size=6, or",
        ),
        ("shard=false offload=true", "Remove parallel.shard=false"),
        ("processes=999 train.device=cuda train.batch_size=999", "GPUs, not 999"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_launch(layout, expected, no_launch):
    assert expected in refused(*train_args("unread.txt", "run", *keys(layout)))
    assert not Path("run").exists()


def test_context_parallelism_takes_any_length_and_few_key_heads():
    layout = keys("context=2 model.kv_heads=1 data.seq_len=31")
    check_config(load_config(None, tiny(*layout), data=False), 2, new=True)


def test_a_pretrained_model_is_checked_from_its_config_alone(no_launch):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 96, "intermediate_size": 96, "max_position_embeddings": 64}
    Path("base").mkdir()
    Path("base/config.json").write_text(json.dumps({"model_type": "llama"} | sizes))

    def error(layout):
        return refused("train", "model.path=base", "data.train=unread", "out=run", *keys(layout))

    assert "model.heads=6. Set parallel.tensor=2." in error("processes=4 tensor=4")
    assert "has adapters. Set parallel.tensor=1." in error("processes=2 tensor=2 model.lora=2")
    assert "nothing to train" in error("processes=2 pipeline=2 model.trainable=embeddings")
    with_adapters = ["model.path=base", "model.lora=2", "parallel.context=2"]
    check_config(load_config(None, with_adapters, data=False), 2, new=True)


def test_a_recipe_is_checked(no_launch):
    args = ["train", "llama-70b", "data.train=unread.txt", "parallel.tensor=16"]
    assert "model.kv_heads=8. Set parallel.tensor=8." in refused(*args)


@pytest.mark.thorough
def test_a_model_of_unknown_size_is_refused_once(corpus):
    args = ["objective=mlm", "model.width=auto", "train.steps=1", *keys("processes=2 tensor=2")]
    assert "is not a causal Transformer" in refused(*train_args(corpus, "run", *args))


@pytest.mark.thorough
def test_a_resume_without_fsdp_ignores_its_keys_with_a_warning(corpus):
    args = train_args(corpus, "run", "train.steps=3")
    first = command(*args, "train.stop_at=1", *keys("processes=2 shard=true"))
    assert "weights all-gathered once a step" in first.err
    second = command("train", "run/config.yaml", "parallel.processes=1", "train.stop_at=2")
    assert second.status == 0 and "so it ignores parallel.keep_gathered" in second.err


def test_auto_shards_a_large_model_and_one_that_is_split_anyway():
    assert build_parallel_dims(ParallelConfig(), 8) == ParallelDims(dp_replicate=8)
    assert build_parallel_dims(ParallelConfig(), 8, large=True) == ParallelDims(dp_shard=8)
    assert build_parallel_dims(ParallelConfig(tensor=2), 8) == ParallelDims(dp_shard=4, tp=2)
    hsdp = ParallelDims(dp_replicate=2, dp_shard=4)
    assert build_parallel_dims(ParallelConfig(replicas=2), 8) == hsdp


def works(arch, parallel, ranks, batch_size, new):
    """State the rules again, independently."""
    tp, cp, pp = parallel.tensor, parallel.context, parallel.pipeline
    chunks = 1 if parallel.pipeline_chunks == "auto" else parallel.pipeline_chunks
    if ranks % (tp * pp * cp) or ranks % (tp * pp * parallel.replicas):
        return False
    heads, dp = arch.attention, ranks // (tp * pp * cp)
    per_rank = batch_size // dp
    return not any(
        (
            arch.mask != "causal" and tp * pp * cp > 1,
            arch.finetuning.lora and tp * pp > 1,
            heads.num_heads % (tp * cp) or heads.num_kv_heads % tp,
            arch.ffn.intermediate_size % tp or arch.layers < pp * chunks,
            per_rank < pp or (batch_size % dp and (new or pp > 1)),
            chunks > 1 and (pp == 1 or per_rank % max(1, per_rank // pp)),
        )
    )


@pytest.mark.parametrize("count", [100, *thorough(1000)])
def test_every_offered_fix_works(count):
    rng, base = random.Random(0), load_config(data=False)
    lora = load_config(None, ["model.path=base", "model.lora=2"], data=False).model.lora
    models = [
        arch_of("llama", 80, 8192, 64, 64, heads=64, kv_heads=8),
        arch_of("llama", 30, 576, 64, 64, heads=9, kv_heads=3),
        arch_of("llama", 4, 256, 64, 64, heads=8).with_settings(lora=lora, trainable="adapters"),
        arch_of("gpt2", 3, 768, 64, 64, ffn_width=1000),
        arch_of("bert", 12, 768, 64, 64),
    ]
    fixes_tried = 0
    for _ in range(count):
        arch, new = rng.choice(models), rng.random() < 0.7
        ranks = rng.choice([1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 64, 512])
        batch_size = rng.choice([1, 4, 5, 18, 21, 48, 1000, 1024])
        sizes = ("tensor", "context", "pipeline", "replicas")
        parallel = ParallelConfig(
            **{key: rng.choice([1, 1, 1, 1, 2, 2, 3, 4, 8, 16]) for key in sizes},
            pipeline_chunks=rng.choice(["auto", "auto", 1, 2, 3]),
        )
        config = base.replace(parallel=parallel, train=base.train.replace(batch_size=batch_size))
        if works(arch, parallel, ranks, batch_size, new):
            LayoutRules(config, arch, new).check(ranks)
            continue
        with pytest.raises(UserError) as error:
            LayoutRules(config, arch, new).check(ranks)
        for fix in str(error.value).split(". ")[1].rstrip(".").lower().split(", or "):
            changes = {k: x if x == "auto" else int(x) for k, x in re.findall(r"(\w+)=(\w+)", fix)}
            other_ranks = int(fix.split()[1].replace(",", "")) if fix.startswith("run") else ranks
            assert new or "batch_size" not in changes
            other_batch = changes.pop("batch_size", batch_size)
            assert works(arch, parallel.replace(**changes), other_ranks, other_batch, new), error
            fixes_tried += 1
    assert fixes_tried > count / 2
