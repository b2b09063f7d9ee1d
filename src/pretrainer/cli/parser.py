"""The command line's grammar. It uses argparse, which starts far faster than its alternatives."""

import argparse
from typing import Any

from pretrainer import __version__
from pretrainer.core.argparser import Parser

MODEL_HELP = "a run folder, a checkpoint, a model folder or a Hub name"
KEYS = """\
main keys (docs/reference/config.md has them all):
  data.train=PATH       a file, folder, glob, URL, hf://OWNER/NAME, or [a, b]
  out=FOLDER            the run's folder
  objective=NAME        lm (default), mlm, bert, albert, bilm, t5, bart, gsg, mt, prefixlm,
                        cls, cls_mlm, sft, dpo, tokenized, vit, beit, clip, vilt, dalle, s2t
  train.minutes=N       the budget; or train.steps, train.tokens, train.epochs
  model.size=NAME       tiny, mini, small, 124m, 350m, 1b, 3b, 7b (default: fits the budget)
  model.family=NAME     llama, gpt2, bert, t5, bart, ... (default: fits the objective)
  model.path=MODEL      continue from this model
  tokenizer.path=NAME   use this tokenizer instead of training one
  data.valid=PATH       held-out text (default: a slice of data.train)
  parallel.processes=N  train on N GPUs, or in N processes, of this machine

example:
  pretrainer train data.train=books.txt out=runs/books train.minutes=2
"""
DOCTOR = """\
It checks devices, precision, attention kernels, compilation, the network interface, collectives
and their bandwidth, the limit on open files, the cache and `out` (docs/guides/doctor.md).

keys that it uses, of a run's config:
  parallel.processes=N  check N GPUs, or N processes, of this machine
  out=FOLDER            also check this folder or bucket
  train.device=NAME     cpu, cuda or mps (default: the first GPU that is present)
  train.precision=NAME  fp32, bf16 or fp16 (default: as a run would choose)
  train.compile=false   leave out compilation, which takes longest

on several machines, start it as you would start `train`:
  srun pretrainer doctor out=/shared/run
"""
TASKS = """\
tasks (docs/guides/tasks.md has their files and options):
  classifier, multi_label, multi_task, siamese, prompt, regression, ranking, simcse, ner,
  extractive_qa, multiple_choice, cloze, text2text, image_classifier, speech2text

main keys, beside those of `train`:
  model.path=MODEL      the model to start from
  data.folds=N          cross-validate, and write out-of-fold features
  train.adversarial=X   fgm or pgd

example:
  pretrainer finetune classifier model.path=runs/encoder data.train=train.tsv \\
      data.valid=dev.tsv out=runs/reviews
"""


def _command(group: Any, name: str, purpose: str, **options: Any) -> Parser:
    parser = group.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", **options
    )
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object on standard output"
    )
    parser.set_defaults(leaf=parser)
    return parser


def _configured(group: Any, name: str, purpose: str, keys: str = KEYS) -> Parser:
    parser = _command(group, name, purpose, epilog=keys)
    parser.usage = "%(prog)s [RECIPE or FILE.yaml] [key=value ...] [options]"
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    return parser


def _reads_data(parser: Parser, required: bool = True, what: str = "the text") -> None:
    purpose = f"{what}; may be repeated"
    parser.add_argument("--data", action="append", required=required, metavar="FILE", help=purpose)
    parser.add_argument(
        "words", nargs="*", metavar="data.KEY=VALUE", help="how to read it: data.encoding=big5, ..."
    )


def _may_trust(parser: Parser) -> None:
    purpose = "run the Python code that comes with the model"
    parser.add_argument("--trust-remote-code", action="store_true", help=purpose)


def _uses_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    _may_trust(parser)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto")


def _takes_images(parser: Parser, verb: str) -> None:
    purpose = f"{verb} these: a file, a folder or a table; may be repeated"
    parser.add_argument("--images", action="append", metavar="PATH", help=purpose)


def _add_predict(commands: Any) -> None:
    parser = _command(commands, "predict", "answer a task, classify images, or transcribe audio")
    _uses_model(parser)
    _reads_data(parser, what="a file, a folder or a table")
    parser.add_argument("--out", metavar="FILE", help="write here; FILE.npy gets the probabilities")
    parser.add_argument("--logits", action="store_true", help="add each class's logit")
    parser.add_argument("--prob", action="store_true", help="add each class's probability")
    purpose = "default: the model's own; objective.KEY=VALUE sets its options"
    parser.add_argument("--objective", metavar="TASK", help=purpose)
    parser.add_argument("--seq-len", type=int, metavar="N", help="default: as in training")
    purpose = "for CLIP and ViLT, the texts to choose among"
    parser.add_argument("--labels", nargs="+", default=(), metavar="LABEL", help=purpose)
    parser.add_argument("--template", default="{}", metavar="TEXT", help="as in 'a photo of a {}'")
    parser.add_argument("--top-k", type=int, default=5, metavar="N", help="classes in --json")
    parser.add_argument(
        "--beams", type=int, default=1, metavar="N", help="for a text that is written"
    )


def _add_finetune(commands: Any) -> None:
    parser = _command(commands, "finetune", "train a model for a task", epilog=TASKS)
    parser.usage = "%(prog)s TASK [FILE.yaml] [key=value ...] [options]"
    parser.add_argument("task", metavar="TASK", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    purpose = "try each value and keep the best run; may be repeated"
    parser.add_argument("--grid", action="append", default=[], metavar="KEY=[A,B]", help=purpose)


def _add_plan(commands: Any) -> None:
    parser = _configured(commands, "plan", "forecast a run's memory and time, and suggest a layout")
    for flag, kind, name, purpose in (
        ("devices", int, "N", "in all (default: parallel.processes)"),
        ("gpu", str, "NAME", "h100, a100, ... (default: this machine's device)"),
        ("per-node", int, "N", "GPUs in each machine (default: 8)"),
        ("memory", float, "GB", "of each device"),
        ("teraflops", float, "N", "each device's peak"),
    ):
        parser.add_argument(f"--{flag}", type=kind, metavar=name, help=purpose)


def _decodes(parser: Parser, longest: int) -> None:
    for flag, kind, purpose in (
        ("max-new-tokens", int, f"stop after this many tokens (default: {longest})"),
        ("temperature", float, "sample; lower is safer"),
        ("top-k", int, "sample from the N likeliest tokens"),
        ("top-p", float, "sample from the likeliest tokens that add up to this probability"),
        ("beams", int, "search with this many beams"),
        ("seed", int, "make sampling repeatable"),
    ):
        parser.add_argument(f"--{flag}", type=kind, metavar="N", help=purpose)


def _add_writing_commands(commands: Any) -> None:
    parser = _command(commands, "generate", "continue, translate, answer, draw or caption")
    _uses_model(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="several run as a batch")
    _takes_images(parser, "caption")
    parser.add_argument("--out", metavar="FOLDER", help="for images that are drawn (default: .)")
    _decodes(parser, 100)
    parser.add_argument("--batch-size", type=int, metavar="N", help="prompts at once (default: 16)")

    chat = _command(commands, "chat", "talk with a model through its chat template")
    _uses_model(chat)
    chat.add_argument("message", nargs="?", metavar="MESSAGE", help="default: each line of input")
    chat.add_argument("--system", metavar="TEXT", help="the system's turn")
    purpose = "vicuna, llama2, llama3, chatml or a Jinja file (default: the model's own)"
    chat.add_argument("--template", default="auto", metavar="NAME", help=purpose)
    _decodes(chat, 512)


def _add_scoring_commands(commands: Any) -> None:
    score = _command(commands, "eval", "score a model on held-out data, or on a task")
    _uses_model(score)
    _reads_data(score, required=False)
    for flag, name, purpose in (
        ("objective", "NAME", "default: the model's own; objective.KEY=VALUE sets its options"),
        ("reference", "MODEL", "what dpo compares with (default: what its run began from)"),
        ("task", "NAME", "lines, topics, choice, qa or lm-eval; task.KEY=VALUE sets its options"),
        ("out", "FOLDER", "write a task's replies and heat map here"),
    ):
        score.add_argument(f"--{flag}", metavar=name, help=purpose)
    score.add_argument("--seq-len", type=int, metavar="N", help="default: as in training")

    cases = _command(commands, "cases", "generate retrieval cases, to score or to train on")
    cases.add_argument("task", choices=["lines", "topics"], metavar="TASK", help="lines or topics")
    cases.add_argument("out", metavar="OUT.jsonl", help="a new file")
    cases.add_argument("words", nargs="*", metavar="task.KEY=VALUE", help="sizes, cases, seed, ...")


def _add_publishing_commands(commands: Any) -> None:
    export = _command(commands, "export", "write a checkpoint as a model folder")
    export.add_argument("run", metavar="RUN", help=MODEL_HELP + ", or a .ckpt of gpt-pretrain")
    export.add_argument("out", metavar="OUT", help="a new or empty folder")
    export.add_argument("--dtype", choices=["auto", "fp32", "bf16", "fp16"], default="auto")
    export.add_argument(
        "--adapter", action="store_true", help="write only LoRA's weights, for peft"
    )
    purpose = "record what it was trained with, as in '{type: linear, factor: 8}'"
    export.add_argument("--rope-scaling", metavar="KEYS", help=purpose)
    export.add_argument("--tokenizer", metavar="NAME", help="for a model that has none")
    export.add_argument("--shard-size", metavar="SIZE", help="of each file (default: 5GB)")
    _may_trust(export)

    average = _command(commands, "average", "write the mean of several models or checkpoints")
    average.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    average.add_argument("--out", required=True, metavar="OUT", help="a new or empty folder")
    _may_trust(average)

    push = _command(commands, "push", "upload a model and its card to the Hub, privately")
    push.usage = "%(prog)s MODEL REPO [--public]\n       %(prog)s --replace-pickles REPO"
    push.add_argument("names", nargs="+", help=argparse.SUPPRESS)
    push.add_argument("--public", action="store_true", help="let anyone see it")
    purpose = "open a pull request that replaces the pickles of REPO with converted copies"
    push.add_argument("--replace-pickles", action="store_true", help=purpose)
    _may_trust(push)


def _add_encoder_commands(commands: Any) -> None:
    fill = _command(commands, "fill-mask", "guess the masked tokens of a text")
    _uses_model(fill)
    fill.add_argument("texts", nargs="+", metavar="TEXT", help="with [MASK] for each hidden token")
    fill.add_argument("--top-k", type=int, default=5, metavar="N", help="guesses (default: 5)")

    embed = _command(commands, "embed", "turn each text or image into a vector")
    _uses_model(embed)
    embed.add_argument("texts", nargs="*", metavar="TEXT")
    embed.add_argument("--lines", metavar="FILE", help="take a text from each line of this file")
    _takes_images(embed, "embed")
    embed.add_argument("--out", metavar="FILE.npy", help="write the vectors here")
    embed.add_argument(
        "--pooling", choices=["auto", "mean", "first", "last", "max"], default="auto"
    )
    embed.add_argument("--normalize", action="store_true", help="give each vector the length 1")
    embed.add_argument("--whiten", type=int, metavar="N", help="keep N decorrelated directions")


def _add_pickle_commands(commands: Any) -> None:
    inspect = _command(commands, "inspect", "say what a checkpoint holds and imports, safely")
    inspect.add_argument("path", metavar="PATH", help="a file, a folder or a Hub name")
    inspect.add_argument("--tensors", action="store_true", help="list every tensor")
    inspect.add_argument("--verify", action="store_true", help="check all checksums, however large")
    inspect.add_argument(
        "--fail-on",
        choices=["pickle", "unknown", "code"],
        help="exit with 1 on any pickle, on any import but plain data's, or on known code alone",
    )
    convert = _command(commands, "convert", "copy a checkpoint with safetensors for its pickles")
    convert.add_argument("source", metavar="SOURCE", help="a file, a folder or a Hub name")
    convert.add_argument("out", metavar="OUT", help="a new or empty folder")
    for parser in (inspect, convert):
        purpose = "leave these files or folders out; may be repeated"
        parser.add_argument("--exclude", action="append", default=[], metavar="GLOB", help=purpose)


def _add_tokenizer_commands(commands: Any) -> None:
    tokenizer = commands.add_parser("tokenizer", help="build or grow a vocabulary")
    actions = tokenizer.add_subparsers(dest="action", metavar="ACTION", required=True)
    learn = _command(actions, "train", "train a tokenizer that transformers loads")
    learn.add_argument("out", metavar="OUT", help="a new or empty folder")
    _reads_data(learn)
    learn.add_argument(
        "--objective", metavar="NAME", help="whose special tokens it gets (default: lm)"
    )
    kinds = ["bpe", "wordpiece", "unigram", "bert", "char", "space"]
    learn.add_argument("--kind", choices=kinds, default="bpe")
    learn.add_argument("--vocab-size", default="auto", metavar="N", help="default: fits the data")
    extend = _command(actions, "extend", "add tokens for a new text to a model and its tokenizer")
    extend.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    extend.add_argument("out", metavar="OUT", help="a new or empty folder")
    _reads_data(extend)
    extend.add_argument("--add", required=True, metavar="N", help="the most tokens to add")
    _may_trust(extend)


def _add_vocab_commands(commands: Any) -> None:
    vocab = commands.add_parser("vocab", help="vocabulary lists, and the vectors of tokens")
    actions = vocab.add_subparsers(dest="action", metavar="ACTION", required=True)
    listed = "a list of tokens, a tokenizer or a model"

    build = _command(actions, "build", "list every word or character of a text, by its count")
    build.add_argument("out", metavar="OUT.txt", help="a new file")
    _reads_data(build)
    build.add_argument("--kind", choices=["space", "char"], default="space")
    build.add_argument("--min-count", type=int, default=1, metavar="N", help="default: 1")

    compare = _command(actions, "compare", "count the tokens that two vocabularies share")
    compare.add_argument("names", nargs=2, metavar="VOCABULARY", help=listed)

    adapt = _command(actions, "adapt", "give a model another vocabulary, keeping the shared rows")
    vectors = _command(actions, "vectors", "write a model's input table in word2vec's text format")
    for parser in (adapt, vectors):
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        _may_trust(parser)
    adapt.add_argument("vocabulary", metavar="VOCABULARY", help=listed)
    adapt.add_argument("out", metavar="OUT", help="a new or empty folder")
    adapt.add_argument("--kind", default="auto", help="how a list splits text: bert, char, space")
    vectors.add_argument("out", metavar="OUT.txt", help="a new file")

    nearest = _command(actions, "nearest", "find the tokens whose vectors are nearest a word's")
    _uses_model(nearest)
    nearest.add_argument("texts", nargs="+", metavar="WORD")
    nearest.add_argument("--context", metavar="TEXT", help="compare them inside this text")
    nearest.add_argument("--candidates", metavar="FILE", help="a list (default: every token)")
    nearest.add_argument("--top-k", type=int, default=15, metavar="N", help="default: 15")


def build_parser() -> Parser:
    parser = Parser(
        prog="pretrainer",
        description="Raw files go in, and a model that transformers loads comes out.",
        epilog="first run:\n  pretrainer train demo\n  pretrainer generate runs/demo 'A function'",
    )
    parser.add_argument("--version", action="version", version=f"pretrainer {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _configured(commands, "train", "prepare, train, validate and export; the same line resumes")
    _add_finetune(commands)
    _add_plan(commands)
    _configured(commands, "doctor", "check that this machine or cluster can train", DOCTOR)
    _configured(commands, "prepare", "tokenize the data, without training")
    preview = _configured(commands, "preview", "show examples as the model gets them")
    preview.add_argument("--count", type=int, default=3, metavar="N", help="examples (default: 3)")
    preview.add_argument("--out", metavar="FOLDER", help="write their pictures here")

    _add_scoring_commands(commands)
    _add_writing_commands(commands)
    _add_predict(commands)
    _add_encoder_commands(commands)
    _add_publishing_commands(commands)
    _add_pickle_commands(commands)

    _add_tokenizer_commands(commands)
    _add_vocab_commands(commands)
    commands.add_parser("tencentpretrain", help="run a command line of TencentPretrain")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """Parse a command line whose flags and `key=value` words may come in any order."""
    if words[0] == "tencentpretrain":  # which has a grammar of its own
        rest = [word for word in words[1:] if word != "--json"]
        return argparse.Namespace(command=words[0], json="--json" in words, words=rest)
    parser = build_parser()
    first, _ = parser.parse_known_args(words)
    depth = 2 if first.command in ("tokenizer", "vocab") else 1
    if words[0] != first.command:
        parser.error(f"{words[0]} goes after the command")
    if "--" in words:  # intermixed parsing would read a prompt such as "-x" as a flag again
        return parser.parse_args(words)
    names = argparse.Namespace(command=first.command, action=getattr(first, "action", None))
    return first.leaf.parse_intermixed_args(words[depth:], names)
