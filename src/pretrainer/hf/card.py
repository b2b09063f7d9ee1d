"""The model card of an exported folder."""

from collections.abc import Mapping
from typing import Any

from pretrainer.core.console import quantity
from pretrainer.hf.configs import class_name, without_equal
from pretrainer.nn.config import Architecture

CARD = """\
---
library_name: {library}
pipeline_tag: {task}
tags:
- pretrainer
---

# A {parameters}-parameter language model

Exported by Pretrainer. {loading}

```python
{example}
```

| | |
|---|---|
{rows}

It inherits the licence and the biases of its training data.
"""
_FOLDER = '"path/to/this/folder"'
_PIPELINE = f'from transformers import pipeline\n\nrun = pipeline("{{}}", {_FOLDER})\nprint({{}})'
_THEIRS = {
    "text-generation": 'run("Once upon a time")[0]["generated_text"]',
    "fill-mask": 'run(f"It was a dark {run.tokenizer.mask_token} and we left.")',
    "text-classification": 'run("It was a dark night.")',
    "feature-extraction": 'run("It was a dark night.")',
}
_SEQ2SEQ = f"""\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

folder = {_FOLDER}
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForSeq2SeqLM.from_pretrained(folder)
inputs = tokenizer("It was a dark night.", return_tensors="pt")
written = model.generate(**inputs, max_new_tokens=20)
print(tokenizer.decode(written[0], skip_special_tokens=True))"""


def _task(shape: Architecture) -> str:
    tasks = {"lm": "text-generation", "cls": "text-classification", "mlm": "fill-mask"}
    return next((tasks[head] for head in tasks if head in shape.targets), "feature-extraction")


def _example(shape: Architecture, ours: bool) -> str:
    if ours:
        call = "generate" if "lm" in shape.targets else "embed"
        return f'import pretrainer\n\nprint(pretrainer.{call}({_FOLDER}, "It was a dark night"))'
    return (
        _SEQ2SEQ if shape.decoder_layers else _PIPELINE.format(_task(shape), _THEIRS[_task(shape)])
    )


def model_card(shape: Architecture, parameters: int, training: Mapping[str, Any]) -> str:
    reason = without_equal(shape)
    layers = f"{shape.layers} + {shape.decoder_layers}" if shape.decoder_layers else shape.layers
    rows = {
        "Architecture": f"{shape.family}, {shape.encoder}" if reason else f"`{class_name(shape)}`",
        "Layers, width": f"{layers}, {shape.width}",
        "Vocabulary": f"{shape.vocab_size:,}",
        "Context": f"{shape.max_positions:,} tokens",
    }
    if "step" in training:
        rows["Objective"] = training["objective"]["name"]
        rows["Training"] = f"{training['tokens']:,} tokens in {training['step']:,} steps"
    for name, value in (training.get("valid") or {}).items():
        if isinstance(value, float):
            rows[f"Held-out {name.replace('_', ' ')}"] = f"{value:.4f}"
    own = f"`transformers` has no class for {reason}, so it loads in Pretrainer:"
    return CARD.format(
        library="pretrainer" if reason else "transformers",
        task=_task(shape),
        parameters=quantity(parameters),
        loading=own if reason else "`transformers` loads it without remote code:",
        example=_example(shape, bool(reason)),
        rows="\n".join(f"| {name} | {value} |" for name, value in rows.items()),
    )
