"""A program written against a release keeps working in every later one."""

import re

import pytest

from pretrainer.training.load_config import load_config

import public_surface
from public_surface import listed


@pytest.fixture(scope="module")
def surface():
    return public_surface.surface()


def fail_on(lines, reason):
    if lines:
        pytest.fail("\n".join([reason, *sorted(lines)]), pytrace=False)


def test_nothing_public_is_removed_or_changed(surface):
    fail_on(
        listed() - surface,
        "A program written against a release must keep working in every later one, and these "
        "lines of tests/release/surface.txt no longer hold. Break one only where users gain: then "
        "delete it, and give the upgrade step in CHANGELOG.md.",
    )


def test_every_addition_is_listed(surface):
    fail_on(
        surface - listed(),
        "These are new in the public interface, and once released they stay for good. If users "
        "need them, run: python scripts/public_surface.py",
    )


def test_the_manual_names_every_function_and_command(request):
    pages = (
        request.config.rootpath / "docs/reference" / name for name in ("commands.md", "python.md")
    )
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    lines = "\n".join(listed())
    functions = set(re.findall(r"^python (\w+)\(", lines, re.MULTILINE)) - {"register_objective"}
    commands = set(re.findall(r"^command ([a-z -]+): --json", lines, re.MULTILINE))
    assert len(functions) > 20 and len(commands) > 20
    assert [name for name in functions | commands if f"`{name}" not in manual] == []


@pytest.mark.parametrize(
    ("alternative", "canonical"),
    [
        ("objective=mlm", "objective.name=mlm"),
        ("optim.lr_decay=0.3", "optim.decay=0.3"),
        ("model.mask=prefix", "model.mask=causal_with_prefix"),
        ("model.norm=normal", "model.norm=layer"),
        ("model.norm=t5", "model.norm=rms"),
        ("model.positions=none", "model.positions=[]"),
        ("model.lora=4", "model.lora.rank=4"),
        (
            "model.rope_scaling={rope_type: ntk, factor: 2}",
            "model.rope_scaling={type: ntk, factor: 2}",
        ),
        ("tokenizer.kind=image", "tokenizer.kind=virtual"),
        ("tokenizer.kind=text_image", "tokenizer.kind=bert"),
        ("tokenizer.special_tokens.mask_token=M", "tokenizer.special_tokens.mask=M"),
        ("train.adversarial=pgd", "train.adversarial.name=pgd"),
        ("train.tokens=2.5M", "train.tokens=2500000"),
        ("data.delimiter=tab", "data.delimiter=\t"),
        ("image.size=32", "image.size=[32, 32]"),
    ],
)
def test_alternative_spellings_keep_working(alternative, canonical):
    first, second = (
        load_config(None, ["model.path=m", x], data=False) for x in (alternative, canonical)
    )
    assert first == second
