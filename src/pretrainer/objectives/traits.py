"""The class-level settings of an objective that are internal to Pretrainer.

A subclass inherits each group whole. To change one field, write
`requirements = replace(Parent.requirements, ...)`. A class with several bases takes the group from
the first base that sets it, so a mixin should not set one.
"""

from dataclasses import dataclass

from pretrainer.nn.config import Encoder, Modality


@dataclass(frozen=True)
class Requirements:
    """What an objective needs from the model, the data pipeline and the trainer."""

    # The model:
    modality: Modality = "text"  # VQ tokens count as text
    dual_encoder: bool = False  # examples can have `pair_inputs`, for a second encoder
    disables_dropout: bool = False  # turn off a pretrained model's dropout

    # The tokenizer and the data:
    adds_special_tokens: bool = True  # texts are wrapped, as in `[CLS] text [SEP]`
    needs_image_tokenizer: bool = False  # images are encoded as VQ tokens
    keeps_aspect_ratio: bool = False  # images are cropped to a square instead of stretched
    keeps_records_whole: bool = False  # records are never split, so `data.long_records` applies

    # The trainer:
    is_contrastive: bool = False  # an example's loss depends on the rest of the global batch
    has_reference: bool = False  # the loss compares the model with its weights at step 0
    has_teacher: bool = False  # the loss compares the model with the model `objective.teacher`


@dataclass(frozen=True)
class Defaults:
    """What `auto` means, beyond the public `family`, `mask`, `dropout` and `epochs`."""

    encoder: Encoder = "transformer"
    pretrained_lr_factor: float = 1.0  # scales the usual learning rate of a pretrained model
    task_epochs: int = 3  # for a task that starts from a pretrained model
    task_batch_size: int = 32
    # Whether the pooling, prompts, length and tokenizer of an embedding model are kept.
    follows_embedding_model: bool = False
