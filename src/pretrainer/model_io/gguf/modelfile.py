"""Writes the Ollama `Modelfile` that goes beside a GGUF file."""

import shlex
from collections.abc import Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Any

import gguf

from pretrainer.core.console import warn
from pretrainer.core.files import value_digest, write_text
from pretrainer.model_io.gguf.chat_probes import TemplateProbe, probe_of
from pretrainer.model_io.gguf.modelfile_template import go_template
from pretrainer.model_io.gguf.stop_tokens import STOP_IDS_KEY, end_of_turn_text
from pretrainer.tokenization.tokenizer import Tokenizer

# From this version on, Ollama runs every GGUF file in llama.cpp's server, and can use its template.
LLAMA_SERVER_VERSION = "0.30.0"
USUAL_CONTEXT = 4096  # Ollama's smallest default. A longer context takes more memory.
_KEYS, _SAMPLING = gguf.Keys.Tokenizer, gguf.Keys.General
_PARAMETERS = {
    "temperature": _SAMPLING.SAMPLING_TEMP,
    "top_k": _SAMPLING.SAMPLING_TOP_K,
    "top_p": _SAMPLING.SAMPLING_TOP_P,
    "min_p": _SAMPLING.SAMPLING_MIN_P,
    "repeat_penalty": _SAMPLING.SAMPLING_PENALTY_REPEAT,
    "repeat_last_n": _SAMPLING.SAMPLING_PENALTY_LAST_N,
}


def write_modelfile(
    gguf_path: Path, metadata: Mapping[str, gguf.GGUFValue], tokenizer: Tokenizer, seq_len: int
) -> Path | None:
    """Write a Modelfile for the GGUF file that has `metadata`, and return its path.

    `seq_len` is the length at which the model was trained. Return None, after a warning, if a
    Modelfile cannot name the GGUF file.
    """
    source = _quoted(f"./{gguf_path.name}")
    if source is None:
        warn(f"Ollama cannot read the name {gguf_path.name!r}, so no Modelfile is written.")
        return None
    values = {key: entry.value for key, entry in metadata.items()}
    architecture = values[gguf.Keys.General.ARCHITECTURE]
    context = min(values[f"{architecture}.context_length"], max(seq_len, USUAL_CONTEXT))
    lines = [f"FROM {source}", f"PARAMETER num_ctx {context}"]
    problems = _old_engine_problems(values, architecture)
    if architecture == "bert" or f"{architecture}.pooling_type" in values:
        lines.append(f"PARAMETER num_batch {context}")  # a text to embed must fit in one batch
    else:
        probe = probe_of(values.get(_KEYS.CHAT_TEMPLATE), tokenizer)
        lines += _generation_parameters(values, tokenizer, probe)
        if template := _template(values, tokenizer, probe):
            lines.append(f'TEMPLATE """{template}"""')
        else:
            problems.append("cannot express its chat template")
    if problems:
        lines.insert(1, f"REQUIRES {LLAMA_SERVER_VERSION}")
        warn(
            f"in Ollama, this model needs version {LLAMA_SERVER_VERSION} or later. An older one "
            f"{' and '.join(problems)}."
        )
    return _write_unused(gguf_path, "\n".join(lines) + "\n")


def _quoted(text: str) -> str | None:
    """Return `text` as a value in a Modelfile, or None if that format, without escapes, cannot."""
    if not text.replace("\n", "").isprintable() or '"""' in text:
        return None
    if '"' in text or "\n" in text:
        return f'"""{text}"""'
    return f'"{text}"' if " " in text else text


def _generation_parameters(
    values: Mapping[str, Any], tokenizer: Tokenizer, probe: TemplateProbe | None
) -> Iterator[str]:
    """Yield the lines for sampling and stopping. Ollama reads neither from the GGUF file."""
    # Some versions of Ollama penalize repetition by default, which changes even a greedy text.
    settings = {_SAMPLING.SAMPLING_PENALTY_REPEAT: 1, **values}
    for name, key in _PARAMETERS.items():
        if key in settings:
            yield f"PARAMETER {name} {settings[key]}"
    stops = [tokenizer.id_to_token(id_) for id_ in values.get(STOP_IDS_KEY, [])]
    if probe:
        stops.append(end_of_turn_text(probe, tokenizer))
    for stop in filter(None, stops):
        if quoted := _quoted(stop):
            yield f"PARAMETER stop {quoted}"


def _template(
    values: Mapping[str, Any], tokenizer: Tokenizer, probe: TemplateProbe | None
) -> str | None:
    """Return the Go template, or None if the model's chat template cannot be translated."""
    if not tokenizer.chat_template:
        return "{{ .Prompt }}"
    added_bos = tokenizer.id_to_token(values[_KEYS.BOS_ID]) if values.get(_KEYS.ADD_BOS) else None
    return go_template(probe, added_bos or "") if probe else None


def _old_engine_problems(values: Mapping[str, Any], architecture: str) -> list[str]:
    """Return what an older Ollama, which ran Qwen3 and BERT itself, lacks or gets wrong."""
    problems = []
    if architecture in ("qwen3", "qwen3moe"):
        if (values[_KEYS.MODEL], values.get(_KEYS.PRE)) != ("gpt2", "qwen2"):
            problems.append("splits text into other tokens than the model learned")
        if values.get(f"{architecture}.rope.scaling.type") == "yarn":
            problems.append("leaves out the attention factor of YaRN")
    if architecture == "bert" and values[_KEYS.MODEL] == "bert":
        problems.append("gives other tokens to accents, symbols and punctuation outside ASCII")
    if architecture == "modern-bert":
        problems.append("cannot load a ModernBERT")
    return problems


def _with_header(body: str) -> str:
    """Prefix a comment with a checksum, by which a later export knows that nobody edited it."""
    return f"# Written by pretrainer export ({value_digest(body)[:8]}).\n{body}"


def _is_free(path: Path, body: str) -> bool:
    """Return whether `path` is new, or an unedited Modelfile for a GGUF file of the same name."""
    if not path.is_file():
        return not path.exists() and not path.is_symlink()
    old = path.read_bytes().decode(errors="replace")
    old_body = old.partition("\n")[2]
    same_source = old_body.partition("\n")[0] == body.partition("\n")[0]
    return same_source and old == _with_header(old_body)


def _write_unused(gguf_path: Path, body: str) -> Path:
    """Write `Modelfile`, or a file named after the GGUF file if that would replace another one."""
    stem = gguf_path.stem
    names = chain(["Modelfile", f"{stem}.Modelfile"], (f"{stem}.{n}.Modelfile" for n in count(2)))
    path = next(path for path in map(gguf_path.with_name, names) if _is_free(path, body))
    write_text(path, _with_header(body))
    if path.name != "Modelfile":
        warn(
            f"{path.with_name('Modelfile')} is edited or belongs to another model, so it is kept. "
            f"For this model, run: ollama create NAME -f {shlex.quote(str(path))}"
        )
    return path
