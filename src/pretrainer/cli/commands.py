"""Each command: its call into the Python API, and its result as a person reads it."""

import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import pretrainer
from pretrainer.api.inference import open_chat
from pretrainer.api.multimodal import save_images
from pretrainer.cli.chat import converse
from pretrainer.cli.render.doctor import show_checks
from pretrainer.cli.render.inspect import objection, show_findings
from pretrainer.cli.render.metrics import show_scores, show_values
from pretrainer.cli.render.plan import show_forecast
from pretrainer.cli.render.preview import show_examples
from pretrainer.core.allocator import keep_freed_memory
from pretrainer.core.console import byte_size, counted, one_line, printable
from pretrainer.core.errors import PretrainerError, UserError

Outcome = tuple[dict[str, Any], str]


class Failed(PretrainerError):
    """A failure whose result is printed all the same."""

    def __init__(self, message: str, exit_status: int, outcome: Outcome) -> None:
        super().__init__(message)
        self.exit_status, self.outcome = exit_status, outcome


def _config(args: Namespace) -> list[Any]:
    """Return the recipe or file, or None, and then the overrides."""
    words = args.words
    named = words and ("=" not in words[0] or words[0].endswith("/config.yaml"))
    return words if named else [None, *words]


def _reading(args: Namespace) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keys that say how to read the data, and those of the objective."""
    from pretrainer.core.overrides import parse_override

    reading, objective = {}, {"name": name} if (name := getattr(args, "objective", None)) else {}
    for key, value in map(parse_override, args.words):
        section, _, name = key.partition(".")
        named = key == "objective" and hasattr(args, "objective")
        if named or (section == "objective" and args.command in ("eval", "predict")):
            objective |= value if isinstance(value, dict) and not name else {name or "name": value}
        elif section == "data" and name not in ("", "train", "valid", "seq_len"):
            reading[name] = value
        else:
            raise UserError(f"{key}: this command takes only the data.* keys that say how to read.")
    return reading, objective


def _task(args: Namespace) -> dict[str, Any]:
    """Take the `task.KEY=VALUE` words out of the arguments."""
    from pretrainer.core.overrides import parse_override

    own = [word for word in args.words if word.startswith("task.")]
    args.words = [word for word in args.words if word not in own]
    if own and not args.task:
        raise UserError(f"{own[0]} goes with --task.")
    keys = {key.removeprefix("task."): value for key, value in map(parse_override, own)}
    return {"name": args.task, **keys} if args.task else {}


def _model_options(args: Namespace, *keys: str) -> dict[str, Any]:
    return {key: getattr(args, key) for key in (*keys, "device", "trust_remote_code")}


def _decoding(args: Namespace) -> dict[str, Any]:
    from pretrainer.inference.config import Decoding

    return {
        x: value for x in Decoding.model_fields if (value := getattr(args, x, None)) is not None
    }


def _trained(result: dict[str, Any]) -> Outcome:
    from pretrainer.parallel.launchers import find_rank_info

    if (seat := find_rank_info()) and seat.rank:
        return {}, ""
    places = {
        key: result[key] for key in ("test", "settings", "features", "model") if result.get(key)
    }
    return result, show_scores((result["valid"] or {}) | places) * result["finished"]


def _train(args: Namespace) -> Outcome:
    keep_freed_memory()
    return _trained(pretrainer.train(*_config(args)))


def _finetune(args: Namespace) -> Outcome:
    from pretrainer.core.overrides import parse_override

    keep_freed_memory()
    grid = dict(map(parse_override, args.grid))
    return _trained(pretrainer.finetune(args.task, *_config(args), grid=grid))


def _plan(args: Namespace) -> Outcome:
    keys = ("devices", "gpu", "per_node", "memory", "teraflops")
    result = pretrainer.plan(
        *_config(args), **{x: v for x in keys if (v := getattr(args, x)) is not None}
    )
    return result, show_forecast(result)


def _doctor(args: Namespace) -> Outcome:
    from pretrainer.parallel.launchers import find_rank_info

    result, seat = pretrainer.doctor(*_config(args)), find_rank_info()
    if seat and seat.rank and result["ranks"] > 1:  # rank 0 has the same result, and prints it
        return {}, ""
    outcome = result, show_checks(result)
    if failed := [check["name"] for check in result["checks"] if not check["ok"]]:
        message = f"{counted(len(failed), 'check')} failed: {', '.join(failed)}."
        raise Failed(message, PretrainerError.exit_status, outcome)
    return outcome


def _prepare(args: Namespace) -> Outcome:
    result = pretrainer.prepare(*_config(args))
    return result, show_values({key: result[key] for key in ("records", "tokens", "skipped")})


def _preview(args: Namespace) -> Outcome:
    result = pretrainer.preview(*_config(args), count=args.count)
    for number, example in enumerate(result["examples"] if args.out else (), 1):
        if not (urls := example.get("pictures")):
            raise UserError("--out: these examples have no pictures. Remove it.")
        from pretrainer.media.images import from_url

        example["files"] = save_images(
            list(map(from_url, urls.values())), args.out, f"example-{number}"
        )
    return result, show_examples(result["examples"])


def _eval(args: Namespace) -> Outcome:
    keep_freed_memory()
    task, (reading, objective) = _task(args), _reading(args)
    options = _model_options(args, "seq_len", "reference", "out") | reading
    result = pretrainer.evaluate(args.model, args.data, objective=objective, task=task, **options)
    return result, show_scores(result)


def _cases(args: Namespace) -> Outcome:
    task = _task(args)
    if args.words:
        raise UserError(f"{args.words[0]}: this command takes only task.KEY=VALUE.")
    result = pretrainer.write_cases(task, args.out)
    return result, show_values(result)


def _for_terminal(text: str) -> str:
    return printable(text) if sys.stdout.isatty() else text


def _generate(args: Namespace) -> Outcome:
    options = _model_options(args, "images", "out") | _decoding(args)
    result = pretrainer.generate(args.model, args.prompts, **options)
    pairs = zip(args.prompts or [""] * len(result["texts"]), result["texts"], strict=True)
    texts = (prompt * result["continues"] + written for prompt, written in pairs)
    return result, _for_terminal(("\n\n" if result["continues"] else "\n").join(texts))


def _chat(args: Namespace) -> Outcome:
    options = _model_options(args, "template") | _decoding(args)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    if args.message is not None:
        asked = [*opening, {"role": "user", "content": args.message}]
        result = pretrainer.chat(args.model, asked, **options)
        return result, _for_terminal(result["text"])
    reply = open_chat(args.model, **options)
    messages = converse(reply, opening, lambda text: print(_for_terminal(text), flush=True))
    return {
        "text": messages[-1]["content"] if messages != opening else "",
        "messages": messages,
    }, ""


def _fill_mask(args: Namespace) -> Outcome:
    result = pretrainer.fill_mask(args.model, args.texts, **_model_options(args, "top_k"))
    lines = []
    for text, masks in zip(result["texts"], result["masks"], strict=True):
        lines.append(text)
        lines += ["  " + ", ".join(f"{x['token']!r} {x['score']:.1%}" for x in xs) for xs in masks]
    return result, _for_terminal("\n".join(lines))


def _embed(args: Namespace) -> Outcome:
    if sum(map(bool, (args.texts, args.lines, args.images))) != 1:
        raise UserError("Give either texts, or --lines FILE, or --images PATH.")
    from pretrainer.data.readers.documents import every_line

    options = _model_options(args, "pooling", "normalize", "whiten", "out", "images")
    texts = every_line(args.lines, "--lines") if args.lines else args.texts
    result = pretrainer.embed(args.model, texts, **options)
    rows = (" ".join(f"{number:.6g}" for number in row) for row in result.get("embeddings", ()))
    about = {key: value for key, value in result.items() if key != "sources"}
    return result, show_values(about) if args.out else "\n".join(rows)


def _predict(args: Namespace) -> Outcome:
    keep_freed_memory()
    keys = ("out", "logits", "prob", "seq_len", "labels", "template", "top_k", "beams")
    reading, objective = _reading(args)
    options = _model_options(args, *keys) | reading
    result = pretrainer.predict(args.model, args.data, objective=objective, **options)
    if args.out:
        return result, show_values({"path": result["path"], "count": len(result["predictions"])})
    return result, _for_terminal(result["text"].removesuffix("\n"))


def _export(args: Namespace) -> Outcome:
    from pretrainer.core.overrides import parse_override

    keys = ("dtype", "adapter", "tokenizer", "shard_size", "trust_remote_code")
    options = {key: getattr(args, key) for key in keys}
    if args.rope_scaling:
        options["rope_scaling"] = parse_override(f"--rope-scaling={args.rope_scaling}")[1]
    result = pretrainer.export(args.run, args.out, **options)
    return result, show_values({"path": result["path"]})


def _push(args: Namespace) -> Outcome:
    if len(args.names) != (1 if args.replace_pickles else 2) or (
        args.replace_pickles and (args.public or args.trust_remote_code)
    ):
        raise UserError("Write `push MODEL REPO [--public]`, or `push --replace-pickles REPO`.")
    if args.replace_pickles:
        result = pretrainer.replace_pickles(args.names[0])
    else:
        options = {"private": not args.public, "trust_remote_code": args.trust_remote_code}
        result = pretrainer.push(*args.names, **options)
    return result, show_values({key: result[key] for key in result.keys() & {"url", "private"}})


def _inspect(args: Namespace) -> Outcome:
    result = pretrainer.inspect(args.path, verify=args.verify, exclude=args.exclude)
    outcome = result, show_findings(result, args.tensors)
    if result["error"]:
        raise Failed(one_line(result["error"]), UserError.exit_status, outcome)
    if args.fail_on and (message := objection(result, args.fail_on)):
        raise Failed(one_line(message), PretrainerError.exit_status, outcome)
    return outcome


def _convert(args: Namespace) -> Outcome:
    result = pretrainer.convert(args.source, args.out, exclude=args.exclude)
    done = f"{counted(result['pickles'], 'pickle')} with {counted(result['tensors'], 'tensor')}"
    return result, f"Converted {done} into {result['path']} ({byte_size(result['bytes'])})."


def _tokenizer(args: Namespace) -> Outcome:
    reading, objective = _reading(args)
    if args.action == "extend":
        options = {"add": args.add, "trust_remote_code": args.trust_remote_code, **reading}
        result = pretrainer.extend_tokenizer(args.model, args.data, args.out, **options)
        return result, show_values(result)
    options = {"kind": args.kind, "vocab_size": args.vocab_size, **reading}
    result = pretrainer.train_tokenizer(
        args.data, args.out, objective=objective.get("name", "lm"), **options
    )
    return result, show_values(result)


def _average(args: Namespace) -> Outcome:
    result = pretrainer.average(args.models, args.out, trust_remote_code=args.trust_remote_code)
    return result, show_values(result)


def _nearest(args: Namespace) -> Outcome:
    from pretrainer.core.files import user_path
    from pretrainer.tokenization.vocab_files import read_vocabulary

    listed = list(read_vocabulary(user_path(args.candidates))) if args.candidates else None
    options = _model_options(args, "context", "top_k")
    result = pretrainer.nearest_words(args.model, args.texts, candidates=listed, **options)
    lines = []
    for word, found in zip(result["words"], result["nearest"], strict=True):
        lines += [word, *(f"  {x['token']}\t{x['score']:.4f}" for x in found)]
    return result, _for_terminal("\n".join(lines))


def _vocab(args: Namespace) -> Outcome:
    trust = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    if args.action == "nearest":
        return _nearest(args)
    if args.action == "build":
        options = {"kind": args.kind, "min_count": args.min_count, **_reading(args)[0]}
        result = pretrainer.build_vocabulary(args.data, args.out, **options)
    elif args.action == "compare":
        result = pretrainer.compare_vocabularies(*args.names)
    elif args.action == "adapt":
        result = pretrainer.adapt_vocabulary(
            args.model, args.vocabulary, args.out, kind=args.kind, **trust
        )
    else:
        result = pretrainer.write_vectors(args.model, args.out, **trust)
    return result, show_values(result)


def _tencentpretrain(args: Namespace) -> Outcome:
    from pretrainer.compat.tencentpretrain.scripts import run_script

    keep_freed_memory()
    result = run_script(args.words)
    if "text" in result:
        return result, _for_terminal(result["text"])
    if "finished" in result:
        return _trained(result)
    shown = {key: x for key, x in result.items() if isinstance(x, str | int | float)}
    return result, show_values(shown)


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "train": _train,
    "finetune": _finetune,
    "plan": _plan,
    "doctor": _doctor,
    "prepare": _prepare,
    "preview": _preview,
    "eval": _eval,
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
    "tencentpretrain": _tencentpretrain,
}
