"""What a trained model makes of a few examples, for the report."""

from typing import Any

import numpy as np
import torch

from pretrainer.data.sampling.collate import Example
from pretrainer.data.store.dataset import TokenizedDataset
from pretrainer.evaluation.task_metrics import predictions_for
from pretrainer.inference.config import Decoding
from pretrainer.inference.generate import continue_rows
from pretrainer.models.base import ModelBase
from pretrainer.models.parallelize import ParallelModel
from pretrainer.nn.config import IGNORE
from pretrainer.objectives.base import Objective
from pretrainer.parallel.device import to_device
from pretrainer.parallel.mesh import Mesh
from pretrainer.tasks.base import Task

COUNT = 3
SAMPLING = Decoding(max_new_tokens=80, temperature=0.8, top_k=40, seed=0)
GREEDY = Decoding(max_new_tokens=80)


@torch.no_grad()
def _predicted(model: ModelBase, objective: Objective, example: Example) -> str:
    with model.evaluating():
        logits = model(to_device(objective.collate([example]), model.device), returns="logits")
    tokenizer, parts = objective.tokenizer, []
    if "cls" in logits:
        parts.append(model.arch.head.labels[int(logits["cls"].argmax())])
    if "mlm" in logits:
        guesses = logits["mlm"][0, :, : tokenizer.size].argmax(-1).cpu().numpy()
        filled = np.where(np.equal(example["labels"], IGNORE), example["inputs"], guesses)
        parts.append(tokenizer.decode([x for x in filled.tolist() if x not in tokenizer.reserved]))
    return "\n".join(parts)


def _expected(model: ModelBase, objective: Objective, example: Example) -> str:
    tokenizer = objective.tokenizer
    parts = [model.arch.head.labels[int(example["class"])]] if "cls" in objective.heads else []
    if "labels" in example:
        ids = np.asarray(example["labels"])
        if "mlm" in objective.heads:
            ids = np.where(ids == IGNORE, example["inputs"], ids)
        side = tokenizer.target if objective.decoder else tokenizer
        frame = {IGNORE, *side.frame.before, *side.frame.between, *side.frame.after}
        parts.append(side.decode([x for x in ids.tolist() if x not in frame]))
    return "\n".join(parts)


def samples(
    model: ModelBase, objective: Objective, records: TokenizedDataset, answers: bool
) -> list[dict[str, str]]:
    source, tokenizer = objective.validation_source(records), objective.tokenizer
    picks = sorted({number * len(source) // COUNT for number in range(COUNT)})
    examples = [objective.example(source, index, np.random.default_rng(index)) for index in picks]
    prompts: list[Any] = [objective.prompt(example) for example in examples]
    if writes := "lm" in objective.heads and None not in prompts:
        texts = continue_rows(model, tokenizer, prompts, GREEDY if answers else SAMPLING, answers)
    else:
        prompts = [list(map(int, example["inputs"])) for example in examples]
        texts = [_predicted(model, objective, example) for example in examples]
    plain, goes_on = {tokenizer.start_id, tokenizer.end_id}, writes and not answers
    return [
        {
            "prompt": tokenizer.decode([token for token in ids if token not in plain]),
            "continuation": text if goes_on else f"\n{text or '(nothing)'}",
            "expected": "" if goes_on else _expected(model, objective, example),
        }
        for ids, text, example in zip(prompts, texts, examples, strict=True)
        if text or (writes and answers)
    ]


def task_samples(model: ModelBase, task: Task, records: Any) -> list[dict[str, str]]:
    some = records.part(np.unique(np.arange(COUNT) * len(records) // COUNT))
    found = predictions_for(ParallelModel(model, Mesh(model.device)), task, some, 1)
    return [
        {
            "prompt": "\n".join(task.tokenizer.decode(x.tolist()) for x in some.pieces(number)),
            "continuation": f"\n{task.said(answer)[0]}",
            "expected": "" if answer["truth"] is None else str(task.said(answer)[1]),
        }
        for number, answer in enumerate(found)
    ]
