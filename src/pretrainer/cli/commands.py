"""Runs each command: calls the Python API, and formats the result for the terminal."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pretrainer
from pretrainer.api.inference import open_chat
from pretrainer.api.multimodal import save_images
from pretrainer.cli.chat import converse
from pretrainer.cli.render.cache import format_cache, format_pruning
from pretrainer.cli.render.curation import format_curation
from pretrainer.cli.render.doctor import format_checks
from pretrainer.cli.render.inspect import fail_on_message, format_inspection
from pretrainer.cli.render.ladder import format_ladder
from pretrainer.cli.render.metrics import format_scores, format_values
from pretrainer.cli.render.plan import format_plan
from pretrainer.cli.render.preview import format_examples
from pretrainer.cli.render.sweep import format_sweep, format_trials
from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.console import byte_size, escape_controls, one_line, pluralize
from pretrainer.core.errors import PretrainerError, UserError
from pretrainer.evaluation.by_source import numbers_of
from pretrainer.parallel.comm import allow_early_exit

Outcome = tuple[dict[str, Any], str]  # a command's result for --json, and as text


class FailedWithResult(PretrainerError):
    """A failure whose result is still printed, such as the findings of `doctor`."""

    def __init__(self, message: str, exit_status: int, outcome: Outcome) -> None:
        super().__init__(message)
        self.exit_status, self.outcome = exit_status, outcome


def _corpora(args: Namespace) -> Any:
    """Return the values of `--data` as entries, since Python may take bare strings for texts."""
    return args.data and [{"path": path} for path in args.data]


def _config_args(args: Namespace) -> list[Any]:
    """Return the recipe or config file (None if there is none), followed by the overrides."""
    first = args.words[0] if args.words else "="
    if (
        "=" not in first
        or first.endswith("/config.yaml")
        or os.path.isdir(os.path.expanduser(first))
    ):
        return args.words  # the folder of a sweep's trial has an = in its name
    return [None, *args.words]


def _split_overrides(args: Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split the overrides into options for reading the data, and options of the objective."""
    from pretrainer.core.overrides import parse_override

    reading = {}
    objective = {"name": args.objective} if getattr(args, "objective", None) else {}
    for key, value in map(parse_override, args.words):
        section, _, name = key.partition(".")
        if key == "objective" and hasattr(args, "objective"):
            objective |= value if isinstance(value, dict) else {"name": value}
        elif section == "objective" and args.command in ("eval", "predict"):
            objective |= value if isinstance(value, dict) and not name else {name or "name": value}
        elif section == "data" and name not in ("", "train", "valid", "seq_len"):
            reading[name] = value
        else:
            raise UserError(f"{key}: this command takes only the data.* keys that say how to read.")
    return reading, objective


def _pop_task(args: Namespace) -> dict[str, Any]:
    """Remove the `task.KEY=VALUE` overrides from `args`, and return the task's settings."""
    from pretrainer.core.overrides import parse_override

    overrides = [arg for arg in args.words if arg.startswith("task.")]
    args.words = [arg for arg in args.words if arg not in overrides]
    if overrides and not args.task:
        raise UserError(f"{overrides[0]} goes with --task.")
    keys = {key.removeprefix("task."): value for key, value in map(parse_override, overrides)}
    return {"name": args.task, **keys} if args.task else {}


def _given(args: Namespace, keys: Iterable[str]) -> dict[str, Any]:
    """Return the options among `keys` that the user has set."""
    return {key: getattr(args, key) for key in keys if getattr(args, key, None) is not None}


def _model_options(args: Namespace, *keys: str) -> dict[str, Any]:
    return {key: getattr(args, key) for key in (*keys, "device", "trust_remote_code")}


def _decoding(args: Namespace) -> dict[str, Any]:
    from pretrainer.inference.config import GenerationOptions

    return _given(args, GenerationOptions.model_fields)


def _is_main_rank() -> bool:
    from pretrainer.parallel.launchers import find_rank_info

    rank_info = find_rank_info()
    return rank_info is None or rank_info.rank == 0


def _training_outcome(result: dict[str, Any]) -> Outcome:
    if not _is_main_rank():
        return {}, ""
    if not result["finished"]:
        return result, ""
    extras = {
        key: result[key] for key in ("test", "settings", "features", "model") if result.get(key)
    }
    tasks = {label: numbers_of(scores) for label, scores in (result.get("tasks") or {}).items()}
    return result, format_scores((result["valid"] or {}) | {"tasks": tasks} | extras)


def _train(args: Namespace) -> Outcome:
    keep_freed_memory()
    allow_early_exit()
    return _training_outcome(pretrainer.train(*_config_args(args)))


def _grid(args: Namespace) -> dict[str, Any]:
    """Parse the arguments of `--grid`. A value is a list even for a key such as `model.path`."""
    from pretrainer.core.overrides import parse_list_override

    for argument in args.grid:
        if argument.count("[") > argument.count("]"):  # the shell has split it at a space
            raise UserError(
                f"--grid: the list in {argument} is not closed. Put quotes around it, as in "
                "--grid 'optim.lr=[3e-5, 1e-4]'."
            )
    grid = {}
    for key, values in map(parse_list_override, args.grid):
        if key in grid:
            raise UserError(f"--grid: {key} is given twice. Put all its values in one list.")
        grid[key] = values
    return grid


@contextmanager
def _suggesting_grid(args: Namespace) -> Iterator[None]:
    """Mention `--grid` if a key that takes one value was given a list without that flag."""
    try:
        yield
    except UserError as error:
        for word in args.words:
            key, _, value = word.partition("=")
            if value.startswith("[") and str(error).startswith(f"{key}: expected"):
                raise UserError(f"{error} To try each value, write --grid '{word}'.") from None
        raise


@contextmanager
def _printing_failed_trials() -> Iterator[None]:
    """Still print the trials of a sweep that their failures have left without a result."""
    from pretrainer.training.sweep.trial import TrialsFailed

    try:
        yield
    except TrialsFailed as error:
        result = {"trials": error.trials, "best": None}
        outcome = result, format_trials(result)
        raise FailedWithResult(str(error), error.exit_status, outcome) from None


def _finetune(args: Namespace) -> Outcome:
    keep_freed_memory()
    allow_early_exit()
    with _printing_failed_trials(), _suggesting_grid(args):
        result = pretrainer.finetune(args.task, *_config_args(args), grid=_grid(args))
    if "trials" not in result:
        return _training_outcome(result)
    return result, f"{format_trials(result)}\n\n{_training_outcome(result)[1]}".rstrip()


def _sweep(args: Namespace) -> Outcome:
    keep_freed_memory()
    with _printing_failed_trials(), _suggesting_grid(args):
        budgets = {"ladder": args.ladder, "predict": args.predict}
        result = pretrainer.sweep(*_config_args(args), grid=_grid(args), **budgets)
    return result, format_ladder(result) if result.get("prediction") else format_sweep(result)


def _branch(args: Namespace) -> Outcome:
    keep_freed_memory()
    allow_early_exit()
    result = pretrainer.branch(
        args.checkpoint, args.out, *_config_args(args), cooldown=args.cooldown, skip=args.skip
    )
    return _training_outcome(result)


def _plan(args: Namespace) -> Outcome:
    cluster = _given(args, ("devices", "gpu", "per_node", "memory", "teraflops"))
    result = pretrainer.plan(*_config_args(args), fit=args.fit, **cluster)
    return result, format_plan(result)


def _doctor(args: Namespace) -> Outcome:
    result = pretrainer.doctor(*_config_args(args))
    if not _is_main_rank() and result["ranks"] > 1:  # rank 0 has the same result, and prints it
        return {}, ""
    outcome = result, format_checks(result)
    if failed := [check["name"] for check in result["checks"] if not check["ok"]]:
        message = f"{pluralize(len(failed), 'check')} failed: {', '.join(failed)}."
        raise FailedWithResult(message, PretrainerError.exit_status, outcome)
    return outcome


def _curate(args: Namespace) -> Outcome:
    result = pretrainer.curate(*_config_args(args))
    return result, format_curation(result)


def _prepare(args: Namespace) -> Outcome:
    result = pretrainer.prepare(*_config_args(args), save=args.save)
    return result, format_values({key: result[key] for key in ("records", "tokens", "skipped")})


def _preview(args: Namespace) -> Outcome:
    result = pretrainer.preview(*_config_args(args), count=args.count)
    if args.out:
        for number, example in enumerate(result["examples"], 1):
            if not example.get("pictures"):
                raise UserError("--out: these examples have no images. Remove it.")
            from pretrainer.media.images import from_data_url

            images = [from_data_url(url) for url in example["pictures"].values()]
            example["files"] = save_images(images, args.out, f"example-{number}")
    return result, format_examples(result["examples"])


def _eval(args: Namespace) -> Outcome:
    keep_freed_memory()
    task = _pop_task(args)
    reading, objective = _split_overrides(args)
    options = _model_options(args, "seq_len", "reference", "out") | reading
    result = pretrainer.evaluate(
        args.model, _corpora(args), objective=objective, task=task, **options
    )
    return result, format_scores(result)


def _compare(args: Namespace) -> Outcome:
    from pretrainer.cli.render.comparison import format_comparison

    result = pretrainer.compare(*args.runs, out=args.out)
    return result, format_comparison(result)


def _cases(args: Namespace) -> Outcome:
    task = _pop_task(args)
    if args.words:
        raise UserError(f"{args.words[0]}: this command takes only task.KEY=VALUE.")
    result = pretrainer.write_cases(task, args.out)
    return result, format_values(result)


def _for_terminal(text: str) -> str:
    """Escape control characters in a model's output, unless it goes to a file or a pipe."""
    return escape_controls(text) if sys.stdout.isatty() else text


def _generate(args: Namespace) -> Outcome:
    options = _model_options(args, "images", "out") | _decoding(args)
    result = pretrainer.generate(args.model, args.prompts, **options)
    if not result["continues"]:
        return result, _for_terminal("\n".join(result["texts"]))
    pairs = zip(args.prompts, result["texts"], strict=True)
    return result, _for_terminal("\n\n".join(prompt + text for prompt, text in pairs))


def _chat(args: Namespace) -> Outcome:
    options = _model_options(args, "template") | _decoding(args)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    if args.message is not None:
        messages = [*opening, {"role": "user", "content": args.message}]
        result = pretrainer.chat(args.model, messages, **options)
        return result, _for_terminal(result["text"])
    reply = open_chat(args.model, **options)
    messages = converse(reply, opening, lambda text: print(_for_terminal(text), flush=True))
    last_reply = messages[-1]["content"] if messages != opening else ""
    return {"text": last_reply, "messages": messages}, ""


def _fill_mask(args: Namespace) -> Outcome:
    result = pretrainer.fill_mask(args.model, args.texts, **_model_options(args, "top_k"))
    lines = []
    for text, masks in zip(result["texts"], result["masks"], strict=True):
        lines.append(text)
        for guesses in masks:
            scored = (f"{guess['token']!r} {guess['score']:.1%}" for guess in guesses)
            lines.append("  " + ", ".join(scored))
    return result, _for_terminal("\n".join(lines))


def _embed(args: Namespace) -> Outcome:
    if sum(map(bool, (args.texts, args.lines, args.images))) != 1:
        raise UserError("Give either texts, or --lines FILE, or --images PATH.")
    from pretrainer.data.readers.documents import read_all_lines

    keys = ("prompt_name", "prompt", "pooling", "normalize", "whiten", "out", "images")
    options = _model_options(args, *keys)
    texts = read_all_lines(args.lines, "--lines") if args.lines else args.texts
    result = pretrainer.embed(args.model, texts, **options)
    rows = (" ".join(f"{number:.6g}" for number in row) for row in result.get("embeddings", ()))
    summary = {key: value for key, value in result.items() if key != "sources"}
    return result, format_values(summary) if args.out else "\n".join(rows)


def _predict(args: Namespace) -> Outcome:
    keep_freed_memory()
    keys = ("out", "logits", "prob", "seq_len", "labels", "template", "top_k", "beams")
    reading, objective = _split_overrides(args)
    options = _model_options(args, *keys) | reading
    result = pretrainer.predict(args.model, _corpora(args), objective=objective, **options)
    if args.out:
        return result, format_values({"path": result["path"], "count": len(result["predictions"])})
    return result, _for_terminal(result["text"].removesuffix("\n"))


def _export(args: Namespace) -> Outcome:
    from pretrainer.core.overrides import parse_override

    keys = ("dtype", "quantize", "adapter", "tokenizer", "shard_size", "trust_remote_code")
    options = {key: getattr(args, key) for key in keys}
    if args.rope_scaling:
        options["rope_scaling"] = parse_override(f"--rope-scaling={args.rope_scaling}")[1]
    result = pretrainer.export(args.run, args.out, **options)
    shown = {key: result[key] for key in ("path", "modelfile") if result.get(key)}
    return result, format_values(shown)


def _push(args: Namespace) -> Outcome:
    has_upload_options = args.public or args.trust_remote_code
    if args.replace_pickles and len(args.names) == 1 and not has_upload_options:
        result = pretrainer.replace_pickles(args.names[0])
    elif not args.replace_pickles and len(args.names) == 2:
        options = {"private": not args.public, "trust_remote_code": args.trust_remote_code}
        result = pretrainer.push(*args.names, **options)
    else:
        raise UserError("Write `push MODEL REPO [--public]`, or `push --replace-pickles REPO`.")
    return result, format_values({key: result[key] for key in result.keys() & {"url", "private"}})


def _inspect(args: Namespace) -> Outcome:
    result = pretrainer.inspect(args.path, verify=args.verify, exclude=args.exclude)
    outcome = result, format_inspection(result, args.tensors)
    if result["error"]:
        raise FailedWithResult(one_line(result["error"]), UserError.exit_status, outcome)
    if args.fail_on and (message := fail_on_message(result, args.fail_on)):
        raise FailedWithResult(one_line(message), PretrainerError.exit_status, outcome)
    return outcome


def _convert(args: Namespace) -> Outcome:
    result = pretrainer.convert(args.source, args.out, exclude=args.exclude)
    done = f"{pluralize(result['pickles'], 'pickle')} with {pluralize(result['tensors'], 'tensor')}"
    return result, f"Converted {done} into {result['path']} ({byte_size(result['bytes'])})."


def _tokenizer(args: Namespace) -> Outcome:
    reading, objective = _split_overrides(args)
    if args.action == "extend":
        options = {"add": args.add, "init": args.init, "trust_remote_code": args.trust_remote_code}
        options |= reading
        result = pretrainer.extend_tokenizer(args.model, _corpora(args), args.out, **options)
        return result, format_values(result)
    options = {"kind": args.kind, "vocab_size": args.vocab_size, **reading}
    result = pretrainer.train_tokenizer(
        _corpora(args), args.out, objective=objective.get("name", "lm"), **options
    )
    return result, format_values(result)


def _average(args: Namespace) -> Outcome:
    result = pretrainer.average(args.models, args.out, trust_remote_code=args.trust_remote_code)
    return result, format_values(result)


def _nearest(args: Namespace) -> Outcome:
    from pretrainer.core.files import user_path
    from pretrainer.tokenization.vocab_files import read_vocabulary

    candidates = list(read_vocabulary(user_path(args.candidates))) if args.candidates else None
    options = _model_options(args, "context", "top_k")
    result = pretrainer.nearest_words(args.model, args.texts, candidates=candidates, **options)
    lines = []
    for word, neighbours in zip(result["words"], result["nearest"], strict=True):
        lines += [word, *(f"  {entry['token']}\t{entry['score']:.4f}" for entry in neighbours)]
    return result, _for_terminal("\n".join(lines))


def _vocab(args: Namespace) -> Outcome:
    trust = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    if args.action == "nearest":
        return _nearest(args)
    if args.action == "build":
        options = {"kind": args.kind, "min_count": args.min_count, **_split_overrides(args)[0]}
        result = pretrainer.build_vocabulary(_corpora(args), args.out, **options)
    elif args.action == "compare":
        result = pretrainer.compare_vocabularies(*args.names)
    elif args.action == "adapt":
        result = pretrainer.adapt_vocabulary(
            args.model, args.vocabulary, args.out, kind=args.kind, **trust
        )
    else:
        result = pretrainer.write_vectors(args.model, args.out, **trust)
    return result, format_values(result)


def _cache(args: Namespace) -> Outcome:
    options = _given(args, ("older_than", "max_size", "include_stopped", "dry_run"))
    if args.operation == "prune":
        result = pretrainer.prune_cache(everything=args.all, **options)
        return result, format_pruning(result)
    if args.all or any(options.values()):
        raise UserError("Only `pretrainer cache prune` takes these options. Add `prune`.")
    result = pretrainer.list_cache()
    return result, format_cache(result)


def _tencentpretrain(args: Namespace) -> Outcome:
    from pretrainer.compat.tencentpretrain.scripts import run_script

    keep_freed_memory()
    result = run_script(args.words)
    if "text" in result:
        return result, _for_terminal(result["text"])
    if "finished" in result:
        return _training_outcome(result)
    scalars = {key: value for key, value in result.items() if isinstance(value, str | int | float)}
    return result, format_values(scalars)


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "train": _train,
    "finetune": _finetune,
    "sweep": _sweep,
    "branch": _branch,
    "plan": _plan,
    "doctor": _doctor,
    "curate": _curate,
    "prepare": _prepare,
    "preview": _preview,
    "eval": _eval,
    "compare": _compare,
    "cases": _cases,
    "generate": _generate,
    "chat": _chat,
    "fill-mask": _fill_mask,
    "embed": _embed,
    "predict": _predict,
    "export": _export,
    "push": _push,
    "inspect": _inspect,
    "convert": _convert,
    "tokenizer": _tokenizer,
    "vocab": _vocab,
    "average": _average,
    "cache": _cache,
    "tencentpretrain": _tencentpretrain,
}
