"""Writes the model card (README.md) of an exported model or adapter."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pretrainer.core.config import flatten
from pretrainer.core.console import quantity
from pretrainer.model_io.inherited_files import Inheritance
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.model_io.sentence_settings import PASSAGE_PROMPTS, SentenceSettings
from pretrainer.models.architecture import Architecture
from pretrainer.models.costs import count_inactive_parameters
from pretrainer.nn.config import TASK_HEADS
from pretrainer.tokenization.processor import Processor

CARD = """\
---
library_name: {library}
pipeline_tag: {task}
{license}tags:
{tags}
---

# A {parameters}-parameter {kind} model

Exported by Pretrainer. {loading}

```python
{example}
```

{tables}

It inherits the licences and the biases of its training data, and of any model that it continues.
"""
ADAPTER_CARD = """\
---
library_name: peft
tags:
- pretrainer
- lora
---

# A LoRA adapter

Exported by Pretrainer. `peft.PeftModel.from_pretrained(base, "path/to/this/folder")` loads it onto
the model that it continues.{embedding}

{tables}
"""
_CHECKSUM_PREFIX = "<!-- `pretrainer push` replaces this card only while it has this checksum: "
_FOLDER = '"path/to/this/folder"'
_PIPELINE = f'from transformers import pipeline\n\nrun = pipeline("{{}}", {_FOLDER})\nprint({{}})'
_PIPELINE_CALLS = {
    "text-generation": 'run("Once upon a time")[0]["generated_text"]',
    "fill-mask": 'run(f"It was a dark {run.tokenizer.mask_token} and we left.")',
    "text-classification": 'run("It was a dark night.")',
    "token-classification": 'run("Ada flew to Taipei.")',
    "feature-extraction": 'run("It was a dark night.")',
}
_CHAT = 'run([{"role": "user", "content": "Hello!"}])[0]["generated_text"][-1]["content"]'
_SEQ2SEQ = f"""\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

folder = {_FOLDER}
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
inputs = tokenizer("It was a dark night.", return_tensors="pt")
written = model.generate(**inputs, max_new_tokens=20)
print(tokenizer.decode(written[0], skip_special_tokens=True))"""
_SENTENCE_TAGS = ["sentence-transformers", "sentence-similarity", "feature-extraction"]
_SENTENCE_TRANSFORMER = f"""\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer({_FOLDER})
queries = model.encode(["When did the ferry leave?"]{{}})
passages = model.encode(["The ferry left at dawn.", "It was a dark night."]{{}})
print(model.similarity(queries, passages))"""
_LABELS = '["a cat", "a dog"]'
_ZERO_SHOT = f'predict({{}}, "photo.jpg", labels={_LABELS})'
# (modality, head) -> (pipeline tag, Pretrainer call, `transformers` pipeline call if one works)
_MULTIMODAL: dict[tuple[str, str | None], tuple[str, str, str | None]] = {
    ("images", "cls"): ("image-classification", 'predict({}, "photo.jpg")', 'run("photo.jpg")'),
    ("images", "mlm"): ("image-feature-extraction", 'embed({}, images="photo.jpg")', None),
    ("text beside images", "clr"): (
        "zero-shot-image-classification",
        _ZERO_SHOT,
        f'run("photo.jpg", candidate_labels={_LABELS})',
    ),
    ("text with images", "sp"): ("zero-shot-image-classification", _ZERO_SHOT, None),
    ("text", "lm"): ("text-to-image", 'generate({}, "a cat")', None),
    ("speech", "lm"): (
        "automatic-speech-recognition",
        'predict({}, "talk.wav")',
        'run("talk.wav")',
    ),
}


def _pipeline_tag(arch: Architecture) -> str:
    tasks = {
        "lm": "text-generation",
        "cls": "text-classification",
        "mlm": "fill-mask",
        "tag": "token-classification",
        "span": "question-answering",
        "choice": "multiple-choice",
    }
    return next((tasks[head] for head in tasks if head in arch.head.kinds), "feature-extraction")


def _text_example(arch: Architecture, native_only: bool, has_chat_template: bool) -> str:
    """Return example code for a text model. With `native_only`, it uses Pretrainer."""
    task = _pipeline_tag(arch)
    if (native_only and set(TASK_HEADS) & set(arch.head.kinds)) or task not in _PIPELINE_CALLS:
        return f'import pretrainer\n\nprint(pretrainer.predict({_FOLDER}, "inputs.jsonl"))'
    if native_only:
        call = "generate" if "lm" in arch.head.kinds else "embed"
        return f'import pretrainer\n\nprint(pretrainer.{call}({_FOLDER}, "It was a dark night"))'
    if has_chat_template and task == "text-generation" and not arch.decoder_layers:
        return _PIPELINE.format(task, _CHAT)
    return _SEQ2SEQ if arch.decoder_layers else _PIPELINE.format(task, _PIPELINE_CALLS[task])


def _embedding_example(settings: SentenceSettings) -> str:
    """Return example code for sentence-transformers, which uses the model's prompts."""
    roles = (("query",), PASSAGE_PROMPTS)
    names = (next(filter(settings.prompts.get, role), None) for role in roles)
    return _SENTENCE_TRANSFORMER.format(*(f', prompt_name="{x}"' if x else "" for x in names))


def _embedding_rows(settings: SentenceSettings) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    if not settings.unsupported:
        rows = {"Pooling": settings.pooling, "Unit length": "yes" if settings.normalize else "no"}
    if settings.max_length:
        rows["Texts are truncated to"] = f"{settings.max_length:,} tokens"
    prompts = {name: text for name, text in settings.prompts.items() if text}
    return rows | {f"Prompt {name}": f'"{text}"' for name, text in prompts.items()}


def _multimodal_example(arch: Architecture, has_hf_class: bool) -> tuple[str, str]:
    """Return the pipeline tag and example code for an image or speech model."""
    head = arch.head.kinds[-1] if arch.head.kinds else None
    task, call, pipeline_call = _MULTIMODAL.get((arch.modality, head), _MULTIMODAL["images", "mlm"])
    if has_hf_class and pipeline_call:
        return task, _PIPELINE.format(task, pipeline_call)
    return task, f"import pretrainer\n\nprint(pretrainer.{call.format(_FOLDER)})"


def _escape(value: Any) -> str:
    """Escape a value so that a Markdown table shows it literally."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^\w ,./=+-]|(?<!\w)_|_(?!\w)", lambda match: f"&#{ord(match[0])};", text)


def _markdown_table(title: str, header: str, rows: Mapping[str, Any]) -> str:
    lines = [f"| {_escape(name)} | {_escape(value)} |" for name, value in rows.items()]
    return "\n".join([f"## {title}\n", f"| {header} |", "|---|---|", *lines]) if lines else ""


def _corpus_shares(
    corpora: Sequence[Mapping[str, Any]], stages: Sequence[Mapping[str, Any]]
) -> list[str]:
    if len(corpora) == 1:
        return ["all"]
    if any(stage["weights"] for stage in stages):
        return ["by stage"] * len(corpora)
    if not all(corpus["weight"] for corpus in corpora):
        return ["in proportion to its size"] * len(corpora)
    total = sum(corpus["weight"] for corpus in corpora)
    return [f"{corpus['weight'] / total:.3g}" for corpus in corpora]


def _setting_rows(training: Mapping[str, Any]) -> dict[str, Any]:
    rows = {"Continued from": training.get("base"), "Distilled from": training.get("teacher")}
    if ancestors := training.get("ancestors"):
        rows["Branched from"] = f"{ancestors[-1]['name']}, step {ancestors[-1]['step']:,}"
        current = {corpus["name"] for corpus in training["data"]}
        earlier = (name for x in ancestors for name in x["data"] if name not in current)
        rows["Earlier data"] = ", ".join(dict.fromkeys(earlier)) or None
    if "step" in training:
        rows["Objective"] = training["objective"]["name"]
        rows["Training"] = f"{training['tokens']:,} tokens in {training['step']:,} steps"
        rows["data.seq_len"] = training["seq_len"]
    rows |= flatten(training.get("settings", {}))
    for index, stage in enumerate(training.get("stages", ())):
        values = stage | {"weights": " / ".join(f"{x:g}" for x in stage["weights"] or ())}
        settings = [f"{key} {value}" for key, value in values.items() if value]
        rows[f"Stage {index}"] = ", ".join(settings) or "the settings above"
    return {name: value for name, value in rows.items() if value not in (None, "auto", [])}


def _training_tables(training: Mapping[str, Any]) -> list[str]:
    corpora = training.get("data", ())
    names = [f"{number}. {corpus['name']}" for number, corpus in enumerate(corpora, 1)]
    shares = _corpus_shares(corpora, training.get("stages", ()))
    valid = training.get("valid") or {}
    groups = {"": valid} | {f" on {name}": x for name, x in valid.get("sources", {}).items()}
    metrics = {
        name.replace("_", " ") + suffix: f"{value:.4f}"
        for suffix, scores in groups.items()
        for name, value in scores.items()
        if isinstance(value, float)
    }
    tables = [
        _markdown_table("Data", "Corpus | Share", dict(zip(names, shares, strict=True))),
        _markdown_table("Settings", "Setting | Value", _setting_rows(training)),
        _markdown_table("Held-out metrics", "Metric | Value", metrics),
    ]
    return list(filter(None, tables))


def _with_checksum(card: str) -> str:
    """Append a card's checksum, by which `is_generated` sees that nobody has edited it."""
    return f"{card}\n{_CHECKSUM_PREFIX}{hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n"


def is_generated(card: str) -> bool:
    """Return whether Pretrainer generated this card and nobody has edited it."""
    card = card.replace("\r\n", "\n")
    body, marker, _ = card.rpartition(f"\n{_CHECKSUM_PREFIX}")
    if marker:
        return card.rstrip() == _with_checksum(body).rstrip()
    return "\nExported by Pretrainer. " in card  # the first cards had no checksum


def adapter_card(training: Mapping[str, Any], settings: SentenceSettings | None) -> str:
    """Return an adapter's card. `settings` are those of an embedding model."""
    embedding = ""
    if settings:
        embedding = f" To embed texts:\n\n```python\n{_embedding_example(settings)}\n```"
    tables = "\n\n".join(_training_tables(training))
    return _with_checksum(ADAPTER_CARD.format(embedding=embedding, tables=tables))


def model_card(
    arch: Architecture,
    parameters: int,
    training: Mapping[str, Any],
    processor: Processor,
    base: Inheritance,
) -> str:
    """Return a model's card. `base` gives its licence, and says whether it embeds texts."""
    reason = why_no_hf_class(arch)
    layers = f"{arch.layers} + {arch.decoder_layers}" if arch.decoder_layers else arch.layers
    model = {
        "Architecture": f"{arch.family}, {arch.encoder}" if reason else class_name(arch),
        "Layers, width": f"{layers}, {arch.hidden_size}",
        "Vocabulary": f"{arch.vocab_size:,}",
        "Context": f"{arch.max_positions:,} tokens",
    }
    if arch.moe.num_experts:
        active = quantity(parameters - count_inactive_parameters(arch))
        model["Experts"] = f"{arch.moe.top_k} of {arch.moe.num_experts}; {active} active parameters"
    task = _pipeline_tag(arch)
    if processor.has_media:
        task, example = _multimodal_example(arch, reason is None)
    else:
        is_chat = processor.tokenizer is not None and processor.tokenizer.chat_template is not None
        example = _text_example(arch, bool(reason), is_chat)
    library, tags = "pretrainer" if reason else "transformers", ["pretrainer"]
    kind = "speech" if arch.embedding.speech else "image" if processor.has_media else "language"
    if settings := base.sentence_settings(processor.tokenizer):
        task, kind = "sentence-similarity", "text embedding"
        model |= _embedding_rows(settings)
        if not reason:
            library, example = "sentence-transformers", _embedding_example(settings)
            tags += _SENTENCE_TAGS
    if patches := arch.image_patches:
        height, width = patches.size
        model["Images"] = f"{height} by {width}, in patches of {patches.patch_size}"
    if not arch.vocab_size:
        del model["Vocabulary"], model["Context"]
    native_note = f"`transformers` has no class for {reason}, so it loads in Pretrainer:"
    card = CARD.format(
        library=library,
        task=task,
        license=yaml.safe_dump(base.license) if base.license else "",
        tags="\n".join(f"- {tag}" for tag in tags),
        kind=kind,
        parameters=quantity(parameters),
        loading=native_note if reason else f"It loads in `{library}`.",
        example=example,
        tables="\n\n".join(
            [_markdown_table("Model", "Property | Value", model), *_training_tables(training)]
        ),
    )
    return _with_checksum(card)
