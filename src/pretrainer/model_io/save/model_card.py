"""The model card of an exported folder."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from pretrainer.core.config import flatten
from pretrainer.core.console import quantity
from pretrainer.model_io.mapping.hf_config import class_name, why_no_hf_class
from pretrainer.models.architecture import Architecture
from pretrainer.nn.config import TASK_HEADS
from pretrainer.tokenization.tokenizer import Tokenizer

CARD = """\
---
library_name: {library}
pipeline_tag: {task}
{license}tags:
- pretrainer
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
the model that it continues.

{tables}
"""
_SEAL = "<!-- `pretrainer push` replaces this card only while it has this checksum: "
_FOLDER = '"path/to/this/folder"'
_PIPELINE = f'from transformers import pipeline\n\nrun = pipeline("{{}}", {_FOLDER})\nprint({{}})'
_THEIRS = {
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
_LABELS = '["a cat", "a dog"]'
_CHOOSES = f'predict({{}}, "photo.jpg", labels={_LABELS})'
# The task, a call of ours, and one of a pipeline's if that serves.
_ON_MEDIA: dict[tuple[str, str | None], tuple[str, str, str | None]] = {
    ("images", "cls"): ("image-classification", 'predict({}, "photo.jpg")', 'run("photo.jpg")'),
    ("images", "mlm"): ("image-feature-extraction", 'embed({}, images="photo.jpg")', None),
    ("text beside images", "clr"): (
        "zero-shot-image-classification",
        _CHOOSES,
        f'run("photo.jpg", candidate_labels={_LABELS})',
    ),
    ("text with images", "sp"): ("zero-shot-image-classification", _CHOOSES, None),
    ("text", "lm"): ("text-to-image", 'generate({}, "a cat")', None),
    ("speech", "lm"): (
        "automatic-speech-recognition",
        'predict({}, "talk.wav")',
        'run("talk.wav")',
    ),
}


def _task(arch: Architecture) -> str:
    tasks = {"lm": "text-generation", "cls": "text-classification", "mlm": "fill-mask"}
    tasks |= {
        "tag": "token-classification",
        "span": "question-answering",
        "choice": "multiple-choice",
    }
    return next((tasks[head] for head in tasks if head in arch.head.kinds), "feature-extraction")


def _example(arch: Architecture, ours: bool, chats: bool) -> str:
    if (ours and set(TASK_HEADS) & set(arch.head.kinds)) or _task(arch) not in _THEIRS:
        return f'import pretrainer\n\nprint(pretrainer.predict({_FOLDER}, "inputs.jsonl"))'
    if ours:
        call = "generate" if "lm" in arch.head.kinds else "embed"
        return f'import pretrainer\n\nprint(pretrainer.{call}({_FOLDER}, "It was a dark night"))'
    if chats and _task(arch) == "text-generation" and not arch.decoder_layers:
        return _PIPELINE.format(_task(arch), _CHAT)
    return _SEQ2SEQ if arch.decoder_layers else _PIPELINE.format(_task(arch), _THEIRS[_task(arch)])


def _for_media(arch: Architecture, theirs: bool) -> tuple[str, str]:
    """Return the task, and an example."""
    head = arch.head.kinds[-1] if arch.head.kinds else None
    task, call, piped = _ON_MEDIA.get((arch.modality, head), _ON_MEDIA["images", "mlm"])
    if theirs and piped:
        return task, _PIPELINE.format(task, piped)
    return task, f"import pretrainer\n\nprint(pretrainer.{call.format(_FOLDER)})"


def _cell(value: Any) -> str:
    """Spell a value so that a page shows it as it is, whatever it holds."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^\w ,./=+-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", text)


def _table(title: str, header: str, rows: Mapping[str, Any]) -> str:
    lines = [f"| {_cell(name)} | {_cell(value)} |" for name, value in rows.items()]
    return "\n".join([f"## {title}\n", f"| {header} |", "|---|---|", *lines]) if lines else ""


def _shares(corpora: Sequence[Mapping[str, Any]]) -> list[str]:
    if len(corpora) == 1:
        return ["all"]
    if not all(corpus["weight"] for corpus in corpora):
        return ["in proportion to its size"] * len(corpora)
    total = sum(corpus["weight"] for corpus in corpora)
    return [f"{corpus['weight'] / total:.3g}" for corpus in corpora]


def _settings(training: Mapping[str, Any]) -> dict[str, Any]:
    rows = {"Continued from": training.get("base")}
    if "step" in training:
        rows["Objective"] = training["objective"]["name"]
        rows["Training"] = f"{training['tokens']:,} tokens in {training['step']:,} steps"
        rows["data.seq_len"] = training["seq_len"]
    rows |= flatten(training.get("settings", {}))
    return {name: value for name, value in rows.items() if value not in (None, "auto", [])}


def _history(training: Mapping[str, Any]) -> list[str]:
    corpora = training.get("data", ())
    names = [f"{number}. {corpus['name']}" for number, corpus in enumerate(corpora, 1)]
    valid = (training.get("valid") or {}).items()
    metrics = {name.replace("_", " "): f"{x:.4f}" for name, x in valid if isinstance(x, float)}
    tables = [
        _table("Data", "Corpus | Share", dict(zip(names, _shares(corpora), strict=True))),
        _table("Settings", "Setting | Value", _settings(training)),
        _table("Held-out metrics", "Metric | Value", metrics),
    ]
    return list(filter(None, tables))


def _sealed(card: str) -> str:
    """End a card with its checksum, by which `is_generated` sees that nobody has edited it."""
    return f"{card}\n{_SEAL}{hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n"


def is_generated(card: str) -> bool:
    """Tell whether a card is one of ours, with nothing in it that a person wrote."""
    card = card.replace("\r\n", "\n")
    body, seal, _ = card.rpartition(f"\n{_SEAL}")
    if seal:
        return card.rstrip() == _sealed(body).rstrip()
    return "\nExported by Pretrainer. " in card  # the first cards had no checksum


def adapter_card(training: Mapping[str, Any]) -> str:
    return _sealed(ADAPTER_CARD.format(tables="\n\n".join(_history(training))))


def model_card(
    arch: Architecture,
    parameters: int,
    training: Mapping[str, Any],
    tokenizer: Tokenizer,
    license: Mapping[str, Any],
) -> str:
    reason = why_no_hf_class(arch)
    layers = f"{arch.layers} + {arch.decoder_layers}" if arch.decoder_layers else arch.layers
    model = {
        "Architecture": f"{arch.family}, {arch.encoder}" if reason else class_name(arch),
        "Layers, width": f"{layers}, {arch.hidden_size}",
        "Vocabulary": f"{arch.vocab_size:,}",
        "Context": f"{arch.max_positions:,} tokens",
    }
    task, example = _task(arch), _example(arch, bool(reason), tokenizer.chat_template is not None)
    if tokenizer.medium:
        task, example = _for_media(arch, reason is None)
    if patches := arch.image_patches:
        model["Images"] = (
            f"{patches.size[0]} by {patches.size[1]}, in patches of {patches.patch_size}"
        )
    if not arch.vocab_size:
        del model["Vocabulary"], model["Context"]
    own = f"`transformers` has no class for {reason}, so it loads in Pretrainer:"
    card = CARD.format(
        library="pretrainer" if reason else "transformers",
        task=task,
        license=yaml.safe_dump(dict(license)) if license else "",
        kind="speech" if arch.embedding.speech else "image" if tokenizer.medium else "language",
        parameters=quantity(parameters),
        loading=own if reason else "It loads in `transformers`.",
        example=example,
        tables="\n\n".join([_table("Model", "Property | Value", model), *_history(training)]),
    )
    return _sealed(card)
