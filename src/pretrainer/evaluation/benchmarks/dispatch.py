"""Running one benchmark on a saved model, and writing the results."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pretrainer.core.errors import UserError
from pretrainer.core.files import new_folder
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.evaluation.benchmarks import items, lm_eval, longeval, questions
from pretrainer.evaluation.benchmarks.heat_map import heat_map
from pretrainer.evaluation.benchmarks.longeval_data import generate_cases
from pretrainer.model_io.load.pretrained import PretrainedSource

_CASES = {"lines": longeval.parse_line_case, "topics": longeval.parse_topic_case}
SCORERS: dict[str, Callable[..., questions.Result]] = {
    "choice": questions.score_choices,
    "qa": questions.score_replies,
    **dict.fromkeys(_CASES, longeval.score_retrieval),
}


def _cases(name: str, options: Any, corpora: Sequence[CorpusFiles]) -> list[longeval.Case]:
    parse = _CASES[name]
    if not corpora:
        cases = [case for record in generate_cases(name, options) for case in parse(record)]
        return longeval.select_cases(cases, options)
    for corpus_files in corpora:  # LongEval's folders also hold the other task and old replies
        matching = [file for file in corpus_files.files if f"_{name}.jsonl" in file.name]
        corpus_files.files = matching or corpus_files.files
    cases = items.read_items(corpora, parse, None)
    if not (kept := longeval.select_cases(cases, options)):
        sizes = sorted({case.size for case in cases})
        raise UserError(f"task.sizes: the files have only the sizes {sizes}. Choose from those.")
    return kept


def load_items(name: str, options: Any, corpora: Sequence[CorpusFiles]) -> Sequence[Any]:
    """Read a built-in benchmark's items from `corpora`, or else generate them."""
    if name in _CASES:
        return _cases(name, options, corpora)
    if not corpora:
        raise UserError(f"--data: the task {name} needs a file of questions. Name it.")
    parse = items.parse_multiple_choice if name == "choice" else items.parse_open_question
    return items.read_items(corpora, parse, options.limit)


def _write(
    out: Path, name: str, source: PretrainedSource, summary: Any, lines: Sequence[Any]
) -> None:
    with new_folder(out) as folder:
        files = {"summary.json": json.dumps(summary, indent=2) + "\n"}
        if lines:
            files["items.jsonl"] = "".join(
                json.dumps(line, ensure_ascii=False) + "\n" for line in lines
            )
        if name in _CASES:
            title = f"{source.public_name}: accuracy of {name[:-1]} retrieval"
            files["heat-map.svg"] = heat_map(title, summary["by_size"], name)
        for file, content in files.items():
            (folder / file).write_text(content, encoding="utf-8")


def run_benchmark(
    find_model: Callable[[], PretrainedSource],
    name: str,
    options: Any,
    corpora: Sequence[CorpusFiles],
    device: str,
    out: Path | None,
) -> dict[str, Any]:
    """Return the benchmark's summary, and write the details to the folder `out`.

    `find_model` may download the model, so it is called only after the data is checked.
    """
    if name == "lm-eval":
        if corpora:
            raise UserError("--data: a task of lm-eval names its own data. Remove --data.")
        lm_eval.require_harness()
        source = find_model()
        summary, lines = lm_eval.run_harness(source, options, device)
    else:
        benchmark_items = load_items(name, options, corpora)
        from pretrainer.evaluation.benchmarks.evaluated_model import EvaluatedModel

        source = find_model()
        model = EvaluatedModel.load(source, options, device)
        summary, lines = SCORERS[name](model, benchmark_items, options)
    if out:
        _write(out, name, source, summary, lines)
    return summary | ({"path": str(out)} if out else {})
