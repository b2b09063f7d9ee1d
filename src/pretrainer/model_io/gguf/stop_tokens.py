"""Tells the runtimes which tokens end a reply."""

from collections.abc import Sequence

import gguf

from pretrainer.core.console import warn
from pretrainer.model_io.gguf.chat_probes import TemplateProbe, special_tokens_in
from pretrainer.tokenization.tokenizer import Tokenizer

STOP_IDS_KEY = "tokenizer.ggml.eos_token_ids"  # only Ollama's own engine reads this list
_KEYS = gguf.Keys.Tokenizer
# llama.cpp has no list of stop tokens. Besides EOS, it stops at the token under each of these keys.
# The last three are otherwise used only to fill in the middle of source code.
_STOP_KEYS = (_KEYS.EOT_ID, _KEYS.EOM_ID, _KEYS.FIM_PAD_ID, _KEYS.FIM_REP_ID, _KEYS.FIM_SEP_ID)
# It also stops at tokens with these texts, whatever the file says.
_STOPS_BY_TEXT = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>"),
    *("<|end|>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# If one of these keys is absent, llama.cpp fills it with a token that has one of these texts.
_GUESSED_BY_TEXT = {
    _KEYS.FIM_PAD_ID: ("<PAD>", "[PAD]", "<|fim_pad|>", "<fim-pad>", "<fim_pad>"),
    _KEYS.FIM_REP_ID: ("<REPO>", "<reponame>", "<|repo_name|>", "<|fim_repo|>", "<fim-repo>"),
    _KEYS.FIM_SEP_ID: ("<|file_sep|>",),
}


def end_of_turn_ids(probe: TemplateProbe, tokenizer: Tokenizer) -> list[int]:
    """Return the first special token after a reply, in the last turn and in an earlier one."""
    found = [special_tokens_in(text, tokenizer)[:1] for text in probe.texts_after_reply()]
    return list(dict.fromkeys(found[0] + found[1]))


def end_of_turn_text(probe: TemplateProbe, tokenizer: Tokenizer) -> str:
    """Return the plain text that opens the next turn, if no special token comes between turns."""
    between = probe.texts_after_reply()[1]
    if special_tokens_in(between, tokenizer) or not between.strip():
        return ""
    return between.rstrip()


def add_stop_tokens(
    writer: gguf.GGUFWriter,
    tokenizer: Tokenizer,
    probe: TemplateProbe | None,
    configured: Sequence[int],
) -> None:
    """Store the template's end of turn, the end token and the `configured` ids as stop tokens."""
    turn_ends = end_of_turn_ids(probe, tokenizer) if probe else []
    candidates = dict.fromkeys([*turn_ends, tokenizer.end_id, *configured])
    stops = [id_ for id_ in candidates if id_ is not None and 0 <= id_ < tokenizer.size]
    if not stops:
        return
    writer.add_array(STOP_IDS_KEY, stops)

    vocabulary = tokenizer.vocabulary
    by_text = {vocabulary[text] for text in _STOPS_BY_TEXT if text in vocabulary}
    covered = {tokenizer.end_id, *by_text}
    waiting = [stops[0], *(id_ for id_ in stops[1:] if id_ not in covered)]
    assigned = dict(zip(_STOP_KEYS, waiting, strict=False))
    for key, texts in _GUESSED_BY_TEXT.items():
        guessed = {vocabulary[text] for text in texts if text in vocabulary}
        if guessed - tokenizer.all_special_ids:  # an ordinary token must not end the text
            assigned.setdefault(key, stops[0])
    for key, token_id in assigned.items():
        writer.add_uint32(key, token_id)

    def names(ids: Sequence[int]) -> str:
        return ", ".join(repr(tokenizer.id_to_token(id_)) for id_ in ids)

    if left_out := waiting[len(_STOP_KEYS) :]:
        warn(
            f"a GGUF file has no room for the stop tokens {names(left_out)}. The Modelfile has "
            "them. Give llama.cpp --special, and each of them as a stop string."
        )
    if unwanted := sorted(by_text - tokenizer.all_special_ids - set(stops)):
        warn(
            f"llama.cpp ends a text at {names(unwanted)} because of its spelling, although this "
            "model has it as an ordinary token."
        )
    if probe and (text := end_of_turn_text(probe, tokenizer)):
        warn(
            "the chat template ends a reply with plain text, which a GGUF file cannot name as a "
            f"stop. The Modelfile does. Give llama.cpp {text!r} as a stop string."
        )
