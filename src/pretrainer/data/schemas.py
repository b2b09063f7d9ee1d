"""The kinds of data that an objective can read. `Objective.layout` names one of them."""

from dataclasses import dataclass
from typing import Literal

from pretrainer.data.config import MEDIA, TASK_LAYOUTS, Layout


@dataclass(frozen=True)
class DataSchema:
    """What the records of one `layout` hold."""

    modality: Literal["text", "image", "audio"] = "text"
    companion: Literal["text", "label"] | None = None  # what comes with each image or audio file
    extensions: tuple[str, ...] = ()  # of its image or audio files
    is_task: bool = False  # the records are the items of a fine-tuning task on text
    is_chat: bool = False  # the records go through a chat template
    accepts_pretokenized: bool = False  # `data.format=examples` can stand in for the records

    @property
    def is_media(self) -> bool:
        return self.modality != "text"


def schema_of(layout: Layout) -> DataSchema:
    media = MEDIA.get(layout)
    return DataSchema(
        media.medium if media else "text",
        media.companion if media else None,
        media.extensions if media else (),
        layout in TASK_LAYOUTS,
        layout in ("conversations", "preferences"),
        layout in ("documents", "sentences", "pairs", "labelled"),
    )
