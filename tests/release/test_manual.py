"""The links in the Markdown files resolve, and the command lines in them parse."""

import re
import shlex
from pathlib import Path

import pytest

from pretrainer.cli.parser import parse
from pretrainer.compat.tencentpretrain import scripts
from pretrainer.core.errors import UserError
from pretrainer.core.overrides import parse_override
from pretrainer.curation.config import load_job
from pretrainer.evaluation.benchmarks.config import parse_benchmark
from pretrainer.training.load_config import load_config

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
CUSTOM_OBJECTIVES = {"fim", "backwards", "median"}  # pages define these, and other tests run them
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def command_lines(page):
    for kind, block in FENCED.findall(page.read_text(encoding="utf-8")):
        if kind != "sh":
            continue
        for line in block.replace("\\\n", " ").splitlines():
            argv = shlex.split(line, comments=True)
            if "pretrainer" in argv:  # perhaps after a launcher
                yield argv[argv.index("pretrainer") + 1 :]


def check_script(argv):
    name, *flags = argv
    script = scripts.SCRIPTS[Path(name).stem]
    known = {*script.optional.split(), *script.required.split()}
    assert {flag[2:] for flag in flags if flag.startswith("--")} <= known


def check(argv):
    args = parse([arg for arg in argv if arg != "..."])
    keys = getattr(args, "words", [])
    if args.command == "tencentpretrain":
        check_script(keys)
    elif args.command == "curate":
        load_job(None, keys)
    elif args.command in ("eval", "cases") and args.task:
        options = {key.removeprefix("task."): value for key, value in map(parse_override, keys)}
        parse_benchmark({"name": args.task, **options})
    elif hasattr(args, "words"):
        named = keys.pop(0) if keys and "=" not in keys[0] else ""
        recipe = named if re.fullmatch(r"[\w-]+", named) else None  # not the reader's own file
        if objective := getattr(args, "objective", None) or getattr(args, "task", None):
            keys = [f"objective={objective}", *keys]
        for tried in getattr(args, "grid", []):
            key, values = parse_override(tried)
            keys.append(f"{key}={values[0]}")
        if not CUSTOM_OBJECTIVES & {key.removeprefix("objective=") for key in keys}:
            load_config(recipe, keys, data=False)


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_pages_that_messages_name_exist():
    sources = (path.read_text(encoding="utf-8") for path in ROOT.glob("src/**/*.py"))
    named = {page for text in sources for page in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_command_lines_parse():
    lines = [(page, argv) for page in PAGES for argv in command_lines(page)]
    assert len(lines) > 80
    for page, argv in lines:
        try:
            check(argv)
        except Exception as error:
            error.add_note(f"{page.name}: pretrainer {shlex.join(argv)}")
            raise


@pytest.mark.parametrize(
    "line",
    [
        "train data.trian=books.txt",
        "train no-such-recipe",
        "train objective=lm objective.mask_rate=0.2",
        "generate runs/books text --heat 2",
        "eval runs/chat --task lines task.size=3",
        "finetune classifier --grid 'optim.rate=[1, 2]'",
    ],
)
def test_a_wrong_line_would_be_noticed(line):
    with pytest.raises(UserError):
        check(shlex.split(line))
