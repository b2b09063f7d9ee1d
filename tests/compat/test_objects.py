"""The `str2*` registries behave like those of `tencentpretrain.utils`."""

import json
import re
from argparse import Namespace
from itertools import islice

import pytest
import torch

from pretrainer.compat import tencentpretrain as utils

from tencent_files import tencent_corpus, word_list

L, T, PATCHES = 24, 20, 5
TEXT, IMAGE = (L,), (3, 16, 16)
# The shapes in each processor's tuple, without the batch dimension. None is not checked.
TUPLES = {
    **dict.fromkeys(("bert", "albert", "cls_mlm"), (TEXT, TEXT, (), TEXT)),
    **dict.fromkeys(("mlm", "lm", "llm_pretrain", "prefixlm"), (TEXT,) * 3),
    "bilm": (TEXT,) * 4,
    "cls": (TEXT, (), TEXT),
    "llm_sft": ((L - 1,),) * 3,
    "mt": (TEXT, (T,), TEXT, (T,), (T,)),
    "bart": (TEXT, (L - 1,), TEXT, (L - 1,), (L - 1,)),
    **dict.fromkeys(("t5", "gsg"), (TEXT, None, TEXT, None, None)),
    "s2t": (None, (L - 1,), None, (L - 1,), (L - 1,)),
    "vit": (IMAGE, (), (PATCHES,)),
    "beit": (IMAGE, (PATCHES,), (PATCHES,), None),
    "clip": (TEXT, IMAGE, TEXT, (PATCHES,)),
    "vilt": (TEXT, IMAGE, (L + PATCHES,), (), (L + PATCHES,)),
    "dalle": ((L + PATCHES - 1,),) * 3,
}


def args_in(folder):
    """Parse the flags that a fixture was made with."""
    pairs = re.findall(r"--(\w+)(?: ([^-]\S*))?", (folder / "flags.txt").read_text())
    values = {
        k: folder / x if k.endswith("_path") else int(x) if x.isdecimal() else x or True
        for k, x in pairs
    }
    return Namespace(**values)


def test_every_registry_has_all_of_tencentpretrains_entries():
    counts = {
        "tokenizer": 9,
        "dataset": 20,
        "dataloader": 20,
        "act": 5,
        "optimizer": 2,
        "scheduler": 8,
        "adv": 2,
    }
    for kind, count in counts.items():
        assert len(registry := getattr(utils, f"str2{kind}")) == count
        assert set(registry.values()) <= {
            getattr(utils, name) for name in utils.__all__ if name[:4] != "str2"
        }
    assert (
        utils.str2dataloader["cls_mlm"] is utils.ClsMlmDataloader
        and utils.gelu(torch.zeros(1)) == 0
    )


@pytest.mark.parametrize("name", ["char", "space", "bert-cased", "bert-uncased", "bpe"])
def test_tokenizers_split_as_in_tencentpretrain(reference, name):
    args = args_in(folder := reference / "tokenizers" / name)
    tokenizer = utils.str2tokenizer[args.tokenizer](args)
    for case in json.loads((folder / "expected.json").read_text()):
        assert tokenizer.convert_tokens_to_ids(case["tokens"]) == case["ids"]
        assert tokenizer.tokenize(case["text"]) == case["tokens"], case["text"]


def test_schedules_and_optimizers_match_tencentpretrain(reference):
    numerics = json.loads((reference / "numerics.json").read_text())
    for run in numerics["schedulers"]:
        steps, warmup = run["total_steps"], run["total_steps"] * run["warmup"]
        optimizer = utils.AdamW([torch.nn.Parameter(torch.zeros(1))], lr=run["learning_rate"])
        lengths = {
            "constant": (),
            "constant_with_warmup": (warmup,),
            "tri_stage": (warmup, steps / 2, steps),
        }
        for name, make in utils.str2scheduler.items():
            (multiplier,) = make(optimizer, *lengths.get(name, (warmup, steps))).lr_lambdas
            assert list(map(multiplier, range(56))) == pytest.approx(run["multipliers"][name]), name
    given = numerics["optimizers"]
    for name, run in given["runs"].items():
        weights = {k: torch.tensor(x, dtype=torch.float64) for k, x in given["initial"].items()}
        groups = [
            {"params": [x], "weight_decay": given["weight_decay"][k]} for k, x in weights.items()
        ]
        optimizer = utils.str2optimizer[name.partition("_")[0]](groups, lr=0.1, **run["settings"])
        for gradients, expected in zip(given["gradients"], run["after_step"], strict=True):
            for key, weight in weights.items():
                weight.grad = torch.tensor(gradients[key], dtype=torch.float64)
            optimizer.step()
            torch.testing.assert_close({k: x.tolist() for k, x in weights.items()}, expected)


@pytest.mark.parametrize("name", ["fgm", "pgd"])
def test_an_attack_moves_the_embeddings_along_their_gradient_and_back(name):
    model = torch.nn.ModuleDict(
        {x: torch.nn.Linear(3, 3, bias=False) for x in ("embedding", "head", "idle")}
    )
    model["head"](model["embedding"](torch.ones(3))).sum().backward()
    before, attack = {x: model[x].weight.clone() for x in model}, utils.str2adv[name](model)
    gradient = model["embedding"].weight.grad.clone()
    if name == "fgm":
        attack.attack(epsilon=0.5)
    else:
        attack.backup_grad()
        for step in range(3):
            attack.attack(epsilon=0.5, alpha=0.3, is_first_attack=not step)
        model.zero_grad()
        attack.restore_grad()
    weight = model["embedding"].weight
    torch.testing.assert_close(weight - before["embedding"], 0.5 * gradient / gradient.norm())
    attack.restore()
    assert all(torch.equal(model[x].weight, before[x]) for x in model) and weight.grad.equal(
        gradient
    )


@pytest.mark.integration
@pytest.mark.parametrize("processor", TUPLES)
def test_each_loader_yields_tuples_of_the_right_shapes(processor):
    args = Namespace(
        vocab_path=word_list(), corpus_path=tencent_corpus(processor), dataset_path="d.pt"
    )
    vars(args).update(seq_length=L, tgt_seq_length=T, image_height=16, image_width=16, patch_size=8)
    args.optimizer, args.warmup = "sgd", 1000  # a user's own flags, which must be ignored
    args.image_tokenizer = {"image_vocab_size": 8}
    args.tokenizer = utils.str2tokenizer[
        {"vit": "virtual", "beit": "image", "dalle": "text_image"}.get(processor, "bert")
    ](args)
    utils.str2dataset[processor](args, args.tokenizer.vocab, args.tokenizer).build_and_save(2)
    loader = utils.str2dataloader[processor]
    whole, second = (
        next(iter(loader(args, "d.pt", 4 // ranks, ranks - 1, ranks, 0, False))) for ranks in (1, 2)
    )
    for values, part, shape in zip(whole, second, TUPLES[processor], strict=True):
        assert len(values) == 4
        if shape is not None:
            assert values.shape[1:] == shape and values[1::2].equal(part)


def padded(pair):
    return pair[0] + [0] * pair[1]


def expected_tuple(processor, example):
    """Build the tuple for one example as TencentPretrain's dataloaders do."""
    row = padded(example[0])
    ends = {"bert": example[-1], "prefixlm": example[-1], "cls": [example[-1][0], sum(example[-1])]}
    first, end = ends.get(processor, example[-1] * 2)
    segments = ([1] * first + [2] * (end - first) + [0] * len(row))[: len(row)]
    if processor == "bert":
        return row, [dict(example[1]).get(n, 0) for n in range(len(row))], example[2], segments
    if processor == "lm":
        return row[:-1], row[1:], segments[:-1]
    if processor == "mt":
        target = padded(example[1])
        return (
            row,
            target[1:],
            segments,
            target[:-1],
            [int(n < len(example[1][0])) for n in range(len(target) - 1)],
        )
    return row, example[1] if processor == "cls" else padded([example[1], example[0][1]]), segments


@pytest.mark.parametrize("processor", ["bert", "cls", "lm", "mt", "prefixlm"])
def test_pickled_datasets_give_the_same_batches_in_every_epoch(reference, processor):
    args = args_in(folder := reference / "datasets" / processor)
    args.tokenizer = utils.BertTokenizer(args)
    args.tgt_tokenizer = utils.CharTokenizer(args, is_src=False) if processor == "mt" else None
    stored = [x for x in json.loads((folder / "examples.json").read_text()) if len(x[0][0]) > 1]
    loader = utils.str2dataloader[processor](args, args.dataset_path, 1, 0, 1, 0)
    for batch, example in zip(islice(loader, 2 * len(stored)), stored * 2, strict=True):
        assert tuple(part[0].tolist() for part in batch) == expected_tuple(processor, example)
