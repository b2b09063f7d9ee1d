"""Defines the commands, their arguments and their help texts.

It uses argparse, which starts far faster than its alternatives.
"""

import argparse
from functools import partial
from typing import Any

from pretrainer import __version__
from pretrainer.core.argparser import Parser

MODEL_HELP = "a run folder, a checkpoint, a model folder or a Hub name"
OUT_FOLDER_HELP = "the output folder, which must be new or empty"
OUT_FILE_HELP = "the output file, which must not exist yet"
SEQ_LEN_HELP = "the sequence length in tokens (default: the one used in training)"
TRAIN_EPILOG = """\
Settings come from an optional built-in recipe, such as `demo`, or a YAML file.
key=value arguments override them.

main keys (docs/reference/config.md lists them all):
  data.train=PATH       the training data: a file, folder, glob, URL,
                        hf://OWNER/NAME, or a list such as [a, b]
  out=FOLDER            the folder for checkpoints, logs and the final model
  objective=NAME        the training objective: lm (default), mlm, bert, albert,
                        bilm, t5, bart, gsg, mt, prefixlm, cls, cls_mlm, sft,
                        dpo, tokenized, vit, beit, clip, vilt, dalle, s2t or
                        distill
  train.minutes=N       how long to train; or set train.steps, train.tokens or
                        train.epochs
  model.size=NAME       tiny, mini, small, 124m, 350m, 1b, 3b or 7b
                        (default: chosen to fit the training budget)
  model.family=NAME     the architecture: qwen3, llama, gpt2, bert, t5, bart, ...
                        (default: chosen to fit the objective)
  model.path=MODEL      continue training this model
  tokenizer.path=NAME   use this tokenizer instead of training one
  data.valid=PATH       the validation data (default: a slice of data.train)
  parallel.processes=N  train on N GPUs, or in N CPU processes, on this machine

example:
"""
EXAMPLES = {
    "train": "data.train=books.txt out=runs/books train.minutes=2",
    "plan": "gpt2-124m --gpu h100 --devices 8",
    "prepare": "data.train=books.txt",
    "preview": "data.train=books.txt objective=mlm",
}
DOCTOR_EPILOG = """\
It checks devices, precision, attention kernels, compilation, the network
interface, collectives and their bandwidth, the limit on open files, the cache
and `out` (see docs/guides/doctor.md). It exits with 1 if a check fails.

It takes the same config as `train`. Its main keys:
  parallel.processes=N  check N GPUs, or N CPU processes, on this machine
  out=FOLDER            also check this folder or bucket
  train.device=NAME     cpu, cuda or mps (default: a GPU if there is one)
  train.precision=NAME  fp32, bf16 or fp16 (default: what `train` would choose)
  train.compile=false   skip the compilation check, which takes longest

On several machines, start it as you would start `train`:
  srun pretrainer doctor out=/shared/run
"""
BRANCH_EPILOG = """\
The branch has its parent's settings, optimizer state and place in the data. It
never changes the parent. Repeat the command to resume.

keys that it may change (docs/guides/branches.md explains them):
  train.steps=N         the budget, counted from step 0; or set train.tokens,
                        train.epochs or train.minutes
  optim.lr=X            the peak learning rate; other optim keys may change too
  optim.schedule=NAME   the schedule, which starts from the learning rate at the
                        checkpoint
  data.train=PATH       the mixture; a known corpus goes on where it stopped
  data.valid, stages, train.batch_size, and all that may change on a resume

examples:
  pretrainer branch runs/a runs/a-cooled --cooldown 200 data.train=best.txt
  pretrainer branch runs/a/checkpoints/step-1000 runs/b --skip 1100-1200
"""
CACHE_EPILOG = """\
The cache is $PRETRAINER_CACHE, or `pretrainer` in your cache folder. Pruning
spares what running jobs use, and files that Pretrainer did not write.

examples:
  pretrainer cache
  pretrainer cache prune --older-than 30d --dry-run
  pretrainer cache prune --max-size 500GB
"""
CURATE_EPILOG = """\
It reads all that `train` reads, and also WARC, WET, HTML, PDF, Word files and
source trees. It writes OUT/kept, OUT/removed and OUT/report.html, and
`train data.train=OUT` reads the kept documents. Repeat the command to resume.

main keys (docs/guides/curation.md explains them all):
  data.train=PATH             the input: a file, folder, glob or URL, or a list
  out=FOLDER                  the output folder, on a disk or an object store
  curate.preset=NAME          safe (default) only removes duplicates; web also
                              applies quality rules and masks personal data
  curate.languages=[en,zh]    keep only these languages
  curate.decontaminate=[F]    remove documents that overlap these test files
  curate.filters=FILE.py:F    keep the documents for which F returns True
  engine.workers=N            the number of processes (default: one per core)
  engine.ray=ADDRESS          run on this Ray cluster

example:
  pretrainer curate data.train=crawl/ out=curated curate.preset=web
"""
SWEEP_EPILOG = """\
main keys, in addition to those of `pretrainer train --help`:
  out=FOLDER              holds a run for each trial; repeat the command to resume
  validation.metric=NAME  what ranks the trials (default: the validation loss)
  engine.trials=N         how many train at once (default: as many as fit)
  engine.ray=ADDRESS      train them on this Ray cluster

example:
  pretrainer sweep data.train=books.txt train.tokens=2M out=runs/grid \\
      --grid 'optim.lr=[0.003, 0.01, 0.03]' --grid 'model.width=[64, 128]'
  pretrainer sweep data.train=books.txt out=runs/ladder \\
      --ladder 3e10,1e11,3e11 --predict 3e12
"""
FINETUNE_EPILOG = """\
tasks (docs/guides/tasks.md describes their file formats and options):
  classifier, multi_label, multi_task, siamese, prompt, regression, ranking,
  simcse, retrieval, ner, extractive_qa, multiple_choice, cloze, text2text,
  image_classifier, speech2text

main keys, in addition to those of `pretrainer train --help`:
  model.path=MODEL      the pretrained model to start from
  data.folds=N          cross-validate on N folds; writes out-of-fold features
  train.adversarial=X   train adversarially, with fgm or pgd

example:
  pretrainer finetune classifier model.path=runs/encoder data.train=train.tsv \\
      data.valid=dev.tsv out=runs/reviews
  pretrainer finetune retrieval model.path=intfloat/e5-small-v2 out=runs/search \\
      data.train=pairs.jsonl 'objective.query_prefix=query: ' \\
      'objective.passage_prefix=passage: '
"""
MAIN_EPILOG = """\
`pretrainer COMMAND --help` describes a command's arguments.

first run:
  pretrainer train demo
  pretrainer generate runs/demo 'A function'
"""


def _add_command(group: Any, name: str, summary: str, epilog: str | None = None) -> Parser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = group.add_parser(name, help=summary, description=description, epilog=epilog)
    _switch(parser, "--json", "print the result as one JSON object")
    parser.set_defaults(command_parser=parser)
    return parser


def _add_config_command(group: Any, name: str, summary: str, epilog: str = "") -> Parser:
    """Add a command that takes a recipe or a YAML file, and `key=value` overrides."""
    epilog = epilog or f"{TRAIN_EPILOG}  pretrainer {name} {EXAMPLES[name]}"
    parser = _add_command(group, name, summary, epilog)
    parser.usage = "%(prog)s [RECIPE or FILE.yaml] [key=value ...] [options]"
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    return parser


def _add_group(commands: Any, name: str, summary: str) -> Any:
    """Add a command with subcommands, such as `vocab`, and return the group to add them to."""
    parser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
    return parser.add_subparsers(dest="action", metavar="ACTION", required=True)


def _argument(parser: Parser, name: str, metavar: str | None, text: str, **options: Any) -> None:
    """Add an argument, and mention its default value, if it has one, in the help text."""
    if options.get("default") and "(default" not in text:
        text += " (default: %(default)s)"
    parser.add_argument(name, metavar=metavar, help=text, **options)


def _switch(parser: Parser, name: str, text: str) -> None:
    parser.add_argument(name, action="store_true", help=text)


def _add_data(parser: Parser, text: str, required: bool = True) -> None:
    text = f"{text}: a file, folder, glob or URL; may be repeated"
    _argument(parser, "--data", "FILE", text, action="append", required=required)
    text = "options for reading the data, such as data.encoding=big5"
    _argument(parser, "words", "data.KEY=VALUE", text, nargs="*")


def _add_trust(parser: Parser) -> None:
    _switch(parser, "--trust-remote-code", "allow running Python code that comes with the model")


def _add_model(parser: Parser, device: bool = True) -> None:
    _argument(parser, "model", "MODEL", MODEL_HELP)
    _add_trust(parser)
    if device:
        text = "where to run the model (default: a GPU if there is one)"
        choices = ["auto", "cpu", "cuda", "mps"]
        _argument(parser, "--device", None, text, choices=choices, default="auto")


def _add_images(parser: Parser, verb: str) -> None:
    text = f"the images to {verb}: a file, a folder or a table; may be repeated"
    _argument(parser, "--images", "PATH", text, action="append")


def _add_objective(parser: Parser, metavar: str, text: str) -> None:
    text += " (default: the model's own); set its options with objective.KEY=VALUE"
    _argument(parser, "--objective", metavar, text)


def _add_decoding(parser: Parser, max_new_tokens: int) -> None:
    add = partial(_argument, parser)
    add("--max-new-tokens", "N", f"stop after N tokens (default: {max_new_tokens})", type=int)
    add("--temperature", "T", "sample at this temperature (default: greedy decoding)", type=float)
    add("--top-k", "N", "sample from the N likeliest tokens", type=int)
    add("--top-p", "P", "sample from the likeliest tokens whose probabilities sum to P", type=float)
    add("--beams", "N", "use beam search with N beams, instead of sampling", type=int)
    add("--seed", "N", "the random seed, which makes sampling repeatable", type=int)


def _add_training_commands(commands: Any) -> None:
    _add_config_command(commands, "train", "train a model; repeat the same command to resume")

    parser = _add_command(commands, "finetune", "fine-tune a model for a task", FINETUNE_EPILOG)
    parser.usage = "%(prog)s TASK [FILE.yaml] [key=value ...] [options]"
    parser.add_argument("task", metavar="TASK", help=argparse.SUPPRESS)
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    text = "train once with each value and keep the best run; may be repeated"
    _argument(parser, "--grid", "KEY=[A,B]", text, action="append", default=[])

    summary = "train a grid of settings side by side, or fit a scaling law"
    add = partial(_argument, _add_config_command(commands, "sweep", summary, SWEEP_EPILOG))
    add("--grid", "KEY=[A,B]", "the values to try; may be repeated", action="append", default=[])
    add("--ladder", "FLOPS,...", "find the best size and learning rate at 3 or more budgets")
    add("--predict", "FLOPS", "the budget to forecast (default: 10 times the ladder's largest)")

    summary = "train on from a checkpoint in a new run, with other settings"
    parser = _add_command(commands, "branch", summary, BRANCH_EPILOG)
    parser.usage = "%(prog)s CHECKPOINT OUT [FILE.yaml] [key=value ...] [options]"
    add = partial(_argument, parser)
    add("checkpoint", "CHECKPOINT", "a checkpoint, or a run folder for its newest checkpoint")
    add("out", "OUT", "the new run's folder")
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)
    add("--cooldown", "STEPS", "decay the learning rate in this many steps, and end", type=int)
    text = "leave out the batches of these steps; may be repeated"
    add("--skip", "FIRST-LAST", text, action="append", default=[])

    summary = "estimate a run's memory and time; suggest its parallelism"
    add = partial(_argument, _add_config_command(commands, "plan", summary))
    add("--fit", "LADDER", "size the run and predict its loss by this `sweep --ladder` folder")
    add("--devices", "N", "the total number of devices (default: parallel.processes)", type=int)
    add("--gpu", "NAME", "the GPU model, such as h100 or a100 (default: this machine's device)")
    add("--per-node", "N", "the number of GPUs in each machine (default: 8)", type=int)
    add("--memory", "GB", "the memory of each device (default: the GPU model's)", type=float)
    add("--teraflops", "N", "each device's peak TFLOP/s (default: the GPU model's)", type=float)

    summary = "check that this machine or cluster can train"
    _add_config_command(commands, "doctor", summary, DOCTOR_EPILOG)
    summary = "extract, filter and deduplicate a folder or a web crawl"
    parser = _add_config_command(commands, "curate", summary, CURATE_EPILOG)
    parser.usage = "%(prog)s [FILE.yaml] [key=value ...] [options]"

    summary = "tokenize the data into the cache, without training"
    text = "also store the tokens and their tokenizer here, as a corpus for data.train"
    _argument(_add_config_command(commands, "prepare", summary), "--save", "DIR", text)

    summary = "show training examples as the model receives them"
    add = partial(_argument, _add_config_command(commands, "preview", summary))
    add("--count", "N", "the number of examples to show", type=int, default=3)
    add("--out", "FOLDER", "save the examples' images in this folder")


def _add_evaluation_commands(commands: Any) -> None:
    parser = _add_command(commands, "eval", "evaluate a model on validation data or a benchmark")
    add = partial(_argument, parser)
    _add_model(parser)
    _add_data(parser, "the data to evaluate on", required=False)
    _add_objective(parser, "NAME", "the objective whose loss is computed")
    add(
        "--reference",
        "MODEL",
        "DPO's reference model (default: the model that training began from)",
    )
    text = "run the benchmark lines, topics, choice, qa or lm-eval; task.KEY=VALUE sets its options"
    add("--task", "NAME", text)
    add("--out", "FOLDER", "with --task, write the model's replies and a heat map to this folder")
    add("--seq-len", "N", SEQ_LEN_HELP, type=int)

    summary = "compare runs: their scores, their curves and the keys in which they differ"
    add = partial(_argument, _add_command(commands, "compare", summary))
    text = "a run's folder or URL; a sweep's folder, or any folder of runs, stands for its runs"
    add("runs", "RUN", text, nargs="+")
    add("--out", "FILE.html", "also write a page with the curves, or update an earlier one")

    summary = "generate long-context retrieval cases to test or train on"
    add = partial(_argument, _add_command(commands, "cases", summary))
    add("task", "TASK", "the retrieval task: lines or topics", choices=["lines", "topics"])
    add("out", "OUT.jsonl", OUT_FILE_HELP)
    text = "the task's options, such as task.sizes=200,400 task.cases=50 task.seed=1"
    add("words", "task.KEY=VALUE", text, nargs="*")


def _add_generation_commands(commands: Any) -> None:
    summary = "generate text from prompts, or generate or caption images"
    parser = _add_command(commands, "generate", summary)
    add = partial(_argument, parser)
    _add_model(parser)
    text = "the texts to continue or answer; put -- before one that starts with a dash"
    add("prompts", "PROMPT", text, nargs="*")
    _add_images(parser, "caption")
    add("--out", "FOLDER", "the folder for generated images (default: the current folder)")
    _add_decoding(parser, max_new_tokens=100)
    add("--batch-size", "N", "the number of prompts in each batch (default: 16)", type=int)

    parser = _add_command(commands, "chat", "chat with a model, using its chat template")
    add = partial(_argument, parser)
    _add_model(parser)
    text = "the message to reply to (default: reply to each line of standard input)"
    add("message", "MESSAGE", text, nargs="?")
    add("--system", "TEXT", "the system prompt")
    text = "the chat template: vicuna, llama2, llama3, chatml or a Jinja file"
    add("--template", "NAME", f"{text} (default: the model's own)", default="auto")
    _add_decoding(parser, max_new_tokens=512)


def _add_predict_command(commands: Any) -> None:
    summary = "run a fine-tuned model on texts, images or audio"
    parser = _add_command(commands, "predict", summary)
    add = partial(_argument, parser)
    _add_model(parser)
    _add_data(parser, "the inputs")
    add("--out", "FILE", "write the predictions to this new file; a .npy file gets probabilities")
    _switch(parser, "--logits", "also output each class's logit")
    _switch(parser, "--prob", "also output each class's probability")
    _add_objective(parser, "TASK", "the task to predict")
    add("--seq-len", "N", SEQ_LEN_HELP, type=int)
    add("--labels", "LABEL", "for CLIP and ViLT, the labels to choose among", nargs="+", default=())
    text = "a sentence to put each label in, such as 'a photo of a {}' (default: the label alone)"
    add("--template", "TEXT", text, default="{}")
    add("--top-k", "N", "the number of classes that --json lists per image", type=int, default=5)
    add("--beams", "N", "the number of beams, for a model that outputs text", type=int, default=1)


def _add_encoder_commands(commands: Any) -> None:
    parser = _add_command(commands, "fill-mask", "predict the masked tokens of a text")
    add = partial(_argument, parser)
    _add_model(parser)
    add("texts", "TEXT", "a text with [MASK] in place of each token to predict", nargs="+")
    add("--top-k", "N", "the number of candidates for each mask", type=int, default=5)

    parser = _add_command(commands, "embed", "compute an embedding for each text or image")
    add = partial(_argument, parser)
    _add_model(parser)
    add("texts", "TEXT", "the texts to embed, unless --lines or --images is given", nargs="*")
    add("--lines", "FILE", "embed each line of this file")
    _add_images(parser, "embed")
    add("--out", "FILE.npy", "write the embeddings to this new file instead of printing them")
    add("--prompt-name", "NAME", "put this prompt of the model before each text: query, document")
    add("--prompt", "TEXT", "put this prefix before each text")
    text = "how to pool the last hidden states (default: the model's own method, or mean)"
    add("--pooling", None, text, choices=["auto", "mean", "first", "last", "max"], default="auto")
    _switch(parser, "--normalize", "scale each embedding to unit length")
    add("--whiten", "N", "reduce the embeddings to N dimensions by PCA whitening", type=int)


def _add_publishing_commands(commands: Any) -> None:
    summary = "write a model as a folder for transformers, or as a GGUF file"
    parser = _add_command(commands, "export", summary)
    add = partial(_argument, parser)
    add("run", "RUN", MODEL_HELP + ", or a .ckpt file from gpt-pretrain")
    add("out", "OUT", OUT_FOLDER_HELP + ", or a new .gguf file for llama.cpp and Ollama")
    text = "the type of a GGUF file: f16 (default), bf16, f32, q8_0, q5_1, q5_0, q4_1 or q4_0"
    add("--quantize", "TYPE", text)
    text = "the dtype of the weights (default: the base model's, or fp32)"
    add("--dtype", None, text, choices=["auto", "fp32", "bf16", "fp16"], default="auto")
    _switch(parser, "--adapter", "write only the LoRA weights, in the format of peft")
    text = "the RoPE scaling used in training, if the model's config omits it"
    add("--rope-scaling", "KEYS", text + ", such as '{type: linear, factor: 8}'")
    add("--tokenizer", "NAME", "the tokenizer to include, for a model that was saved without one")
    add("--shard-size", "SIZE", "the maximum size of each weights file (default: 5GB)")
    _add_trust(parser)

    summary = "average the weights of several models or checkpoints"
    parser = _add_command(commands, "average", summary)
    _argument(parser, "models", "MODEL", f"two or more models, each {MODEL_HELP}", nargs="+")
    _argument(parser, "--out", "OUT", OUT_FOLDER_HELP, required=True)
    _add_trust(parser)

    epilog = f"MODEL is {MODEL_HELP}.\nREPO is a Hub repository, as OWNER/NAME."
    parser = _add_command(commands, "push", "upload a model to the Hugging Face Hub", epilog)
    parser.usage = "%(prog)s MODEL REPO [--public]\n       %(prog)s --replace-pickles REPO"
    parser.add_argument("names", nargs="+", help=argparse.SUPPRESS)
    _switch(parser, "--public", "make a new repository public (default: private)")
    text = "open a pull request that replaces the pickles in REPO with converted files"
    _switch(parser, "--replace-pickles", text)
    _add_trust(parser)


def _add_pickle_commands(commands: Any) -> None:
    summary = "safely list a checkpoint's tensors and pickle imports"
    inspect = _add_command(commands, "inspect", summary)
    _argument(inspect, "path", "PATH", "a file, a folder or a Hub name")
    _switch(inspect, "--tensors", "list every tensor")
    _switch(inspect, "--verify", "also verify the checksums of local files over 128 MiB")
    text = (
        "exit with 1 if a file is a pickle (pickle), imports more than plain data (unknown), or "
        "imports a name that is known to run code (code)"
    )
    _argument(inspect, "--fail-on", None, text, choices=["pickle", "unknown", "code"])

    summary = "convert a checkpoint's pickles to safetensors and JSON"
    convert = _add_command(commands, "convert", summary)
    _argument(convert, "source", "SOURCE", "a file, a folder or a Hub name")
    _argument(convert, "out", "OUT", OUT_FOLDER_HELP)
    for parser in (inspect, convert):
        text = "skip the files or folders that match; may be repeated"
        _argument(parser, "--exclude", "GLOB", text, action="append", default=[])


def _add_tokenizer_commands(commands: Any) -> None:
    actions = _add_group(commands, "tokenizer", "train a tokenizer, or add tokens to a model")

    parser = _add_command(actions, "train", "train a tokenizer that transformers loads")
    add = partial(_argument, parser)
    add("out", "OUT", OUT_FOLDER_HELP)
    _add_data(parser, "the text to train on")
    add("--objective", "NAME", "include the special tokens of this objective (default: lm)")
    kinds = ["bpe", "wordpiece", "unigram", "bert", "char", "space"]
    add("--kind", None, "the tokenization algorithm", choices=kinds, default="bpe")
    add("--vocab-size", "N", "the number of tokens (default: chosen from the data)", default="auto")

    parser = _add_command(actions, "extend", "add tokens to a model's tokenizer and embeddings")
    _add_model(parser, device=False)
    _argument(parser, "out", "OUT", OUT_FOLDER_HELP)
    _add_data(parser, "the text to learn new tokens from")
    _argument(parser, "--add", "N", "the maximum number of tokens to add", required=True)
    text = "how the new embeddings start: mean, or bigrams for a script that the model hardly knows"
    _argument(parser, "--init", "HOW", text, default="mean")


def _add_vocab_commands(commands: Any) -> None:
    actions = _add_group(commands, "vocab", "work with vocabulary files and token embeddings")
    vocabulary_help = "a file with one token per line, a tokenizer or a model"

    parser = _add_command(actions, "build", "list a corpus's words or characters by frequency")
    add = partial(_argument, parser)
    add("out", "OUT.txt", OUT_FILE_HELP)
    _add_data(parser, "the text to count")
    text = "count whitespace-separated words, or characters"
    add("--kind", None, text, choices=["space", "char"], default="space")
    add("--min-count", "N", "omit tokens that occur fewer than N times", type=int, default=1)

    parser = _add_command(actions, "compare", "count the tokens that two vocabularies share")
    _argument(parser, "names", "VOCABULARY", vocabulary_help, nargs=2)

    summary = "replace a model's vocabulary, keeping the embeddings of shared tokens"
    parser = _add_command(actions, "adapt", summary)
    add = partial(_argument, parser)
    _add_model(parser, device=False)
    add("vocabulary", "VOCABULARY", f"the new vocabulary: {vocabulary_help}")
    add("out", "OUT", OUT_FOLDER_HELP)
    add("--kind", "KIND", "how a file of tokens splits text: bert, char or space", default="auto")

    summary = "write a model's input embeddings in word2vec's text format"
    parser = _add_command(actions, "vectors", summary)
    _add_model(parser, device=False)
    _argument(parser, "out", "OUT.txt", OUT_FILE_HELP)

    parser = _add_command(actions, "nearest", "find the tokens most similar to a word, by cosine")
    add = partial(_argument, parser)
    _add_model(parser)
    add("texts", "WORD", "the words to look up", nargs="+")
    text = "compare hidden states at the word's position in this text, not input embeddings"
    add("--context", "TEXT", text)
    add("--candidates", "FILE", "the tokens to choose from, one per line (default: all tokens)")
    add("--top-k", "N", "the number of tokens to show for each word", type=int, default=15)


def _add_cache_command(commands: Any) -> None:
    parser = _add_command(commands, "cache", "list or prune the cache", CACHE_EPILOG)
    add = partial(_argument, parser)
    add("operation", None, "what to do", nargs="?", choices=["list", "prune"], default="list")
    add("--older-than", "AGE", "prune what was last used over AGE ago, such as 12h, 30d or 8w")
    add("--max-size", "SIZE", "prune the least recently used entries down to SIZE, such as 50GB")
    _switch(parser, "--all", "prune entries of any age and size")
    _switch(parser, "--include-stopped", "also prune what unfinished runs need to resume")
    _switch(parser, "--dry-run", "show what would be pruned, and delete nothing")


def build_parser() -> Parser:
    parser = Parser(
        prog="pretrainer",
        description="Pre-train a model on raw files, and export it for transformers.",
        epilog=MAIN_EPILOG,
    )
    parser.add_argument("--version", action="version", version=f"pretrainer {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    _add_training_commands(commands)
    _add_evaluation_commands(commands)
    _add_generation_commands(commands)
    _add_predict_command(commands)
    _add_encoder_commands(commands)
    _add_publishing_commands(commands)
    _add_pickle_commands(commands)
    _add_tokenizer_commands(commands)
    _add_vocab_commands(commands)
    _add_cache_command(commands)
    commands.add_parser("tencentpretrain", help="run a TencentPretrain script's command line")
    return parser


def parse(argv: list[str]) -> argparse.Namespace:
    """Parse a command line whose flags and `key=value` arguments may come in any order."""
    if argv[0] == "tencentpretrain":  # its scripts parse their own arguments
        rest = [argument for argument in argv[1:] if argument != "--json"]
        return argparse.Namespace(command=argv[0], json="--json" in argv, words=rest)
    parser = build_parser()
    # Intermixed parsing does not support subcommands, so a first pass finds the command's parser.
    known, _ = parser.parse_known_args(argv)
    if argv[0] != known.command:
        parser.error(f"{argv[0]} goes after the command")
    if "--" in argv:  # intermixed parsing would read a prompt such as "-x" as a flag again
        return parser.parse_args(argv)
    action = getattr(known, "action", None)
    namespace = argparse.Namespace(command=known.command, action=action)
    return known.command_parser.parse_intermixed_args(argv[2:] if action else argv[1:], namespace)
