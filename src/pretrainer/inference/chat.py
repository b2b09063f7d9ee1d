"""Chats with a model through its chat template."""

from collections.abc import Sequence

from pretrainer.core.console import notice
from pretrainer.core.errors import UserError
from pretrainer.data.readers.chat_turns import Message
from pretrainer.inference.config import GenerationOptions
from pretrainer.model_io.load.pretrained import PretrainedSource
from pretrainer.tokenization.chat import Chat, Unrenderable, with_template
from pretrainer.tokenization.chat_templates import TEMPLATES
from pretrainer.tokenization.tokenizer import Tokenizer


def chat_tokenizer(original: Tokenizer, name: str, template: str, key: str) -> Tokenizer:
    """Return the model's tokenizer with a chat template. `key` is the option that errors cite."""
    if template == "auto" and not original.chat_template:
        raise UserError(
            f"{name} has no chat template. Tune it with objective=sft or, if it was tuned "
            f"elsewhere, set {key} to one of {', '.join(TEMPLATES)}."
        )
    tokenizer = with_template(original, template, key)
    if tokenizer.size > original.size:
        raise UserError(
            f"{key}: {name} lacks the special tokens of {template}, so it was not tuned with "
            "that template. Name the one that it was."
        )
    return tokenizer


class ChatModel:
    """A loaded model that replies to conversations."""

    def __init__(self, source: PretrainedSource, template: str, device: str) -> None:
        arch = source.arch
        if arch.mask == "causal_with_prefix":  # only the prompt is read both ways, not the reply
            arch = arch.with_settings(mask="causal")
        if not arch.is_causal_lm:
            raise UserError(f"{source.name} is not a causal language model, as `chat` needs.")
        tokenizer = chat_tokenizer(source.require_tokenizer(), source.name, template, "--template")
        self._chat = Chat(tokenizer)
        from pretrainer.model_io.load.weights import load_weights
        from pretrainer.parallel.device import pick_device

        self._model = load_weights(source, pick_device(device, "device"))

    def _prompt(self, messages: Sequence[Message], reserve: int) -> list[int]:
        """Encode a conversation, dropping its oldest exchanges to leave `reserve` tokens free.

        The system message is always kept.
        """
        kept = list(messages)
        limit = self._model.arch.max_positions
        first = 1 if kept[0]["role"] == "system" else 0
        ids = self._chat.prompt(kept)
        while len(ids) > limit - reserve and len(kept) > first + 2:
            del kept[first : first + 2]
            ids = self._chat.prompt(kept)
        if len(ids) >= limit:
            raise UserError(f"The message takes {len(ids):,} of {limit:,} positions. Shorten it.")
        if len(kept) < len(messages):
            notice(f"The oldest {len(messages) - len(kept)} turns no longer fit in the context.")
        return ids

    def reply(self, messages: Sequence[Message], options: GenerationOptions) -> str:
        from pretrainer.inference.generate import generate_from_ids

        limit = self._model.arch.max_positions
        try:
            ids = self._prompt(messages, min(options.max_new_tokens, limit // 4))
        except Unrenderable as error:
            raise UserError(f"This conversation cannot be used: {error}.") from None
        options = options.replace(max_new_tokens=min(options.max_new_tokens, limit - len(ids)))
        return generate_from_ids(self._model, self._chat.tokenizer, [ids], options, False)[
            0
        ].strip()
