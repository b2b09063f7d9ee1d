"""Runs the trained model on a few text examples, for the report."""

from typing import Any

import numpy as np
import torch

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.task_metrics import predict_dataset
from pretrainer.inference.config import GenerationOptions
from pretrainer.inference.generate import generate_from_ids
from pretrainer.models.base import ModelBase
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device
from pretrainer.parallel.mesh import Mesh
from pretrainer.tasks.base import Task
from pretrainer.tasks.data.dataset import TaskDataset

COUNT = 3
SAMPLING = GenerationOptions(max_new_tokens=80, temperature=0.8, top_k=40, seed=0)
GREEDY = GenerationOptions(max_new_tokens=80)


@torch.no_grad()
def _predict(model: ModelBase, objective: Objective, example: Example) -> str:
    """Return an encoder's predicted class, and its input with the masked tokens filled in."""
    with model.evaluating():
        logits = model(to_device(objective.collate([example]), model.device), returns="logits")
    tokenizer = objective.tokenizer
    parts = []
    if "cls" in logits:
        parts.append(model.arch.head.labels[int(logits["cls"].argmax())])
    if "mlm" in logits:
        predicted_ids = logits["mlm"][0, :, : tokenizer.size].argmax(-1).cpu().numpy()
        filled = np.where(np.equal(example["labels"], IGNORE), example["inputs"], predicted_ids)
        parts.append(
            tokenizer.decode([x for x in filled.tolist() if x not in tokenizer.all_special_ids])
        )
    return "\n".join(parts)


def _expected_text(model: ModelBase, objective: Objective, example: Example) -> str:
    parts = [model.arch.head.labels[int(example["class"])]] if "cls" in objective.heads else []
    if "labels" in example:
        ids = np.asarray(example["labels"])
        if "mlm" in objective.heads:
            ids = np.where(ids == IGNORE, example["inputs"], ids)
        tokenizer = objective.processor.output_tokenizer
        special = {
            IGNORE,
            *tokenizer.special_template.before,
            *tokenizer.special_template.between,
            *tokenizer.special_template.after,
        }
        parts.append(tokenizer.decode([x for x in ids.tolist() if x not in special]))
    return "\n".join(parts)


def text_samples(
    model: ModelBase, objective: Objective, dataset: TokenizedDataset, answers: bool
) -> list[dict[str, str]]:
    """Generate or predict for a few examples. `answers` says if the model replies to its prompt."""
    source = objective.validation_source(dataset)
    tokenizer = objective.tokenizer
    indices = sorted({n * len(source) // COUNT for n in range(COUNT)})
    examples = [objective.example(source, index, np.random.default_rng(index)) for index in indices]
    prompts: list[Any] = [objective.sample_prompt(example) for example in examples]
    generates = "lm" in objective.heads and None not in prompts
    if generates:
        options = GREEDY if answers else SAMPLING
        output_tokenizer = objective.processor.output_tokenizer
        texts = generate_from_ids(model, output_tokenizer, prompts, options, answers)
    else:
        prompts = [list(map(int, example["inputs"])) for example in examples]
        texts = [_predict(model, objective, example) for example in examples]
    hidden_ids = {tokenizer.start_id, tokenizer.end_id}
    continues = generates and not answers
    return [
        {
            "prompt": tokenizer.decode([token for token in ids if token not in hidden_ids]),
            "continuation": text if continues else f"\n{text or '(nothing)'}",
            "expected": "" if continues else _expected_text(model, objective, example),
        }
        for ids, text, example in zip(prompts, texts, examples, strict=True)
        if text or (generates and answers)
    ]


def task_samples(model: ModelBase, task: Task, dataset: TaskDataset) -> list[dict[str, str]]:
    """Return a task's predictions for a few records, beside their labels."""
    subset = dataset.subset(np.unique(np.arange(COUNT) * len(dataset) // COUNT))
    predictions = predict_dataset(ParallelModel(model, Mesh(model.device)), task, subset, 1)
    return [
        {
            "prompt": "\n".join(task.tokenizer.decode(x.tolist()) for x in subset.token_ids(n)),
            "continuation": f"\n{task.format_sample(answer)[0]}",
            "expected": "" if answer["truth"] is None else str(task.format_sample(answer)[1]),
        }
        for n, answer in enumerate(predictions)
    ]
