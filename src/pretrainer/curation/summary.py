"""Turns a job's tally into its result, its list of files and its warnings."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pretrainer.core.console import notice, one_line, pluralize, warn
from pretrainer.curation.fields import valid_text
from pretrainer.curation.report import Step, UnreadFile
from pretrainer.curation.scan import describe_problem
from pretrainer.curation.tally import KEPT, Tally
from pretrainer.data.discovery.corpus_files import CorpusFiles
from pretrainer.data.io.formats import extension_of

MAX_NAMED = 5  # files in a message


def unread(sources: Sequence[CorpusFiles]) -> list[UnreadFile]:
    """Return the files that were found and not read, each with the reason."""
    files = []
    for source in sources:
        by_status = {"ignored": source.ignored, "excluded": source.excluded}
        by_status |= {f"{split}_split": paths for split, paths in source.other_splits.items()}
        files += [
            UnreadFile(valid_text(path), status, source.why_ignored.get(path, ""))
            for status, paths in by_status.items()
            for path in paths
        ]
    return files


def file_list(tally: Tally, sources: Sequence[CorpusFiles]) -> Iterator[dict[str, Any]]:
    """Yield a line of files.jsonl for each file, whether it was read or not."""
    names = (valid_text(file.name) for source in sources for file in source.files)
    for name in dict.fromkeys(names):
        yield {
            "file": name,
            "status": "read",
            "kept": tally.kept_sources[name],
            "removed": tally.removed_sources[name],
            "broken": tally.broken_sources[name],
        }
    for name, status, reason in unread(sources):
        yield {"file": name, "status": status} | ({"reason": reason} if reason else {})


def job_result(
    tally: Tally, steps: Sequence[Step], sources: Sequence[CorpusFiles]
) -> dict[str, Any]:
    """Return what `curate --json` prints. The rules are in the order in which they apply."""
    rules = dict.fromkeys([*(rule for step in steps for rule in step.rules), *tally.documents])
    statuses = Counter(read=sum(len(source.files) for source in sources))
    statuses.update(file.status for file in unread(sources))
    return {
        "read": tally.documents.total(),
        "kept": tally.documents[KEPT],
        "removed": {x: tally.documents[x] for x in rules if x != KEPT and tally.documents[x]},
        "read_characters": tally.characters.total(),
        "kept_characters": tally.characters[KEPT],
        "languages": dict(tally.kept_languages.most_common()),
        "masked": dict(tally.masked.most_common()),
        "files": dict(statuses),
        "broken": [
            {name: example[name] for name in ("source", "id", "rule", "detail")}
            for example in tally.broken
        ],
    }


def note_divided_files(tally: Tally, sources: Sequence[CorpusFiles]) -> None:
    """Say how to keep text files whole, if some of their paragraphs were removed."""
    names = [
        name
        for source in sources
        if source.corpus.documents == "auto"
        for name in (valid_text(file.name) for file in source.files)
        if extension_of(name) == ".txt" and tally.kept_sources[name] and tally.removed_sources[name]
    ]
    if names:
        notice(
            f"Removed paragraphs or lines from {pluralize(len(names), 'text file')}, such as "
            f"{one_line(names[0])}. If each file is one document, set data.documents=file."
        )


def _describe_ignored(sources: Sequence[CorpusFiles]) -> str:
    """Count the ignored files by their reason, as in "3 files (hidden: 2, unknown kind: 1)"."""
    reasons = Counter(x.reason or "other" for x in unread(sources) if x.status == "ignored")
    counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
    return f"{pluralize(reasons.total(), 'file')} ({counts})"


def show_warnings(result: Mapping[str, Any], sources: Sequence[CorpusFiles], report: str) -> None:
    """Name what could not be read, and say so if little is left."""
    removed = result["removed"]
    counts = [
        pluralize(removed[f"broken_{noun}"], noun)
        for noun in ("file", "record")
        if f"broken_{noun}" in removed
    ]
    if counts:
        named = [describe_problem(x["id"], x["detail"]) for x in result["broken"][:MAX_NAMED]]
        lines = [f"{' and '.join(counts)} could not be read. removed/ lists each one.", *named]
        warn("\n  ".join(map(one_line, lines)))
    if result["files"].get("ignored"):
        notice(f"Ignored {_describe_ignored(sources)}. files.jsonl and the report name them.")
    if not result["kept"]:
        warn(f"no document was kept. {report} shows why.")
