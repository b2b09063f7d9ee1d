"""Corpora, vocabularies and configs in the layouts of TencentPretrain."""

import json
import re
from pathlib import Path

from pretrainer.data.preprocess.count_vocabulary import RESERVED
from pretrainer.objectives.config import OBJECTIVES

from support import corpus_for, stories
from task_files import WORDS

BERT = {"emb_size": 32, "hidden_size": 32, "feedforward_size": 32, "heads_num": 2, "layers_num": 1}
BERT |= {
    "embedding": ["word", "pos", "seg"],
    "max_seq_length": 48,
    "dropout": 0.0,
    "tie_weights": True,
}


def word_list(path="vocab.txt"):
    """Write a vocabulary file that covers the test corpora, and return its path."""
    words = re.findall(r"\w+|[.:]", " ".join([*stories(30), *WORDS]).lower())
    tokens = [
        *RESERVED,
        *words,
        *"abcdefghijklmnopqrstuvwxyz",
        *(f"<extra_id_{n}>" for n in range(12)),
    ]
    Path(path).write_text(
        "".join(f"{token}\n" for token in dict.fromkeys(tokens)), encoding="utf-8"
    )
    return path


def config_file(path="config.json", **changes):
    """Write the config of a tiny BERT with `changes` applied, and return its path."""
    Path(path).write_text(json.dumps(BERT | changes))
    return path


def tencent_corpus(processor):
    """Write a small corpus in the format that a data processor reads, and return its path."""
    path, texts = Path(f"{processor}.corpus"), stories(30)
    if processor == "llm_sft":
        lines = [
            json.dumps({"instruction": x[:6], "input": x[6:17], "output": x[17:]}) for x in texts
        ]
    elif processor == "llm_pretrain":
        lines = [json.dumps({"text": text}) for text in texts]
    elif OBJECTIVES[processor].layout == "sentences":
        lines = [text.replace(". ", ".\n") + "\n" for text in texts]
    elif OBJECTIVES[processor].layout == "labelled":
        lines = [f"{2 if 'tide' in text else 0}\t{text}" for text in texts]
    else:
        return corpus_for(processor, 30)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
