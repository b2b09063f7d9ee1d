"""The registry of data schemas, the kinds of records that an objective can read.

`Objective.layout` is a key of `SCHEMAS`. To add a schema, add its name to `data.config.Layout` and
an entry here. Functions are named as `module:attribute` and imported on first use, because they
live in higher layers, some of them in `pretrainer.tasks`.
"""

import pkgutil
from dataclasses import dataclass, replace
from typing import Any, Literal

from pretrainer.core.errors import UserError, suggest
from pretrainer.data.config import Layout
from pretrainer.media.config import AUDIO_EXTENSIONS, IMAGE_EXTENSIONS


@dataclass(frozen=True)
class DataSchema:
    """What the records of one layout hold, and which code reads and prepares them."""

    # (corpus_files, layout) -> FileReader
    reader: str
    # (corpus_files, processor, layout, device) -> PreparedCorpus; empty for texts and chats
    prepare: str = ""
    # (reader, corpus_files, layout) -> the records that are not held out, to train a tokenizer on
    training_records: str = "pretrainer.data.preprocess.assign_splits:training_records"
    modality: Literal["text", "image", "audio"] = "text"
    companion: Literal["text", "label"] | None = None  # what comes with each image or audio file
    extensions: tuple[str, ...] = ()  # the extensions of the image or audio files
    is_task: bool = False  # the records are the items of a fine-tuning task on text
    is_chat: bool = False  # the records go through a chat template
    accepts_pretokenized: bool = False  # `data.format=examples` can stand in for the records

    @property
    def is_media(self) -> bool:
        return self.modality != "text"

    def load(self, name: Literal["reader", "prepare", "training_records"]) -> Any:
        """Import and return the function or class that one of the first three fields names."""
        return pkgutil.resolve_name(getattr(self, name))


_DOCUMENTS = DataSchema(
    "pretrainer.data.readers.documents:DocumentReader", accepts_pretokenized=True
)
_TABLE = DataSchema("pretrainer.data.readers.tabular:TableReader", accepts_pretokenized=True)
_CHAT = DataSchema("pretrainer.data.readers.chat:ConversationReader", is_chat=True)
_IMAGES = DataSchema(
    "pretrainer.data.media.reader:MediaReader",
    "pretrainer.data.media.prepare:prepare_media",
    "pretrainer.data.media.prepare:training_annotations",
    modality="image",
    extensions=IMAGE_EXTENSIONS,
)
_AUDIO = replace(_IMAGES, modality="audio", extensions=AUDIO_EXTENSIONS)
_TASK = DataSchema(
    "pretrainer.tasks.data.parsers:task_reader",
    "pretrainer.tasks.data.prepare:prepare_task",
    "pretrainer.tasks.data.prepare:training_items",
    is_task=True,
)

SCHEMAS: dict[Layout, DataSchema] = {
    "documents": _DOCUMENTS,  # a text
    "sentences": _DOCUMENTS,  # a text, stored sentence by sentence
    "pairs": _TABLE,  # a source and a target
    "labelled": _TABLE,  # a label, and one or two texts
    "conversations": _CHAT,  # chat messages, with the loss on the replies
    "preferences": _CHAT,  # a chosen and a rejected conversation
    "tokens": replace(_CHAT, is_chat=False),  # `input_ids`, with optional `labels`
    "images": _IMAGES,
    "labelled_images": replace(_IMAGES, companion="label"),
    "captioned_images": replace(_IMAGES, companion="text"),
    "recordings": _AUDIO,
    "transcribed": replace(_AUDIO, companion="text"),
    "classes": _TASK,  # one or two texts, and a class
    "class_sets": _TASK,  # one or two texts, and any number of classes
    "scores": _TASK,  # one or two texts, and a number
    "rankings": _TASK,  # a question, a candidate answer, and whether it is relevant
    "similar": _TASK,  # a text, with an optional similar text and similarity score
    "relevant": _TASK,  # a query, a relevant passage, and passages that are not relevant
    "tags": _TASK,  # words, with a tag each
    "spans": _TASK,  # a question, and a passage that contains the answer
    "choices": _TASK,  # a multiple-choice question
    "blanks": _TASK,  # a cloze passage, and candidates for its blanks
    "rewrites": _TASK,  # one or two texts, and a target text
}


def schema_of(layout: Layout) -> DataSchema:
    if layout not in SCHEMAS:  # a user's own objective may name any
        raise UserError(f"The objective's layout {layout!r} is unknown. {suggest(layout, SCHEMAS)}")
    return SCHEMAS[layout]
