"""Builds the command for a tiny run of any registered objective or task."""

from pathlib import Path

from pretrainer.objectives.config import OBJECTIVES, TASKS
from pretrainer.tokenization.train import train_tokenizer

from support import corpus_for, random_hf_model, stories, tiny, train_args, write_jsonl
from task_files import task_args

NAMES = OBJECTIVES.names()
# Each of these has the same kind of head as another objective or task. The slowest tests cover
# that other one by default, and leave these to the thorough tier.
SIMILAR_OBJECTIVES = ("mlm", "albert", "cls", "gsg", "mt", "prefixlm", "vit", "bart", "distill")
SIMILAR_OBJECTIVES += ("cls_mlm", "tokenized", "beit")
SIMILAR_TASKS = ("ranking", "cloze", "image_classifier", "speech2text", "siamese")
SIMILAR_TASKS += ("regression", "text2text", "prompt")


def _tokenized_args(out, *extra):
    tokenizer = train_tokenizer(stories(120), "bpe", 320)
    tokenizer.save(Path("tokenizer"))
    rows = [{"input_ids": list(tokenizer.encode(text))[:32]} for text in stories(120)]
    keys = ["objective=tokenized", "tokenizer.path=tokenizer", *extra]
    return train_args(write_jsonl("ids.jsonl", rows), out, *keys)


def _distill_args(out, *extra):
    if not Path("teacher").exists():
        tokenizer = train_tokenizer(stories(120), "bpe", 320)
        random_hf_model("llama", "teacher", tokenizer, max_position_embeddings=1024)
    keys = ["objective=distill", "objective.teacher=teacher", *extra]
    return train_args(corpus_for("distill"), out, *keys)


def run_args(name, out, *extra):
    """Write the data that `name` reads into the current folder, and return its command."""
    if name in TASKS:
        return task_args(name, out, *tiny(*extra))
    if name == "tokenized":
        return _tokenized_args(out, *extra)
    if name == "distill":
        return _distill_args(out, *extra)
    return train_args(corpus_for(name), out, f"objective={name}", *extra)
