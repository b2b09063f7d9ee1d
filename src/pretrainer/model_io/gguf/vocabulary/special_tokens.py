"""The roles of special tokens, and the tokens that llama.cpp puts around a text."""

from pretrainer.model_io.gguf.vocabulary.pipeline import Spec, steps_of, unsupported
from pretrainer.model_io.gguf.vocabulary.table import Vocabulary
from pretrainer.tokenization.tokenizer import Tokenizer


def assign_roles(tokenizer: Tokenizer, vocabulary: Vocabulary, embeds: bool) -> None:
    """Fill in the special ids and the flags that add them, as `embed` or `generate` does."""
    before, between, after = tokenizer.special_template
    if not embeds:
        before, after = before[:1] if before[:1] == [tokenizer.start_id] else [], []
    if len(before) > 1 or len(after) > 1:
        raise unsupported("it puts several special tokens before or after a text, not just one")
    if vocabulary.model == "bert" and not (before and after):
        raise unsupported(
            "it is a WordPiece tokenizer, for which llama.cpp always puts a text between CLS and "
            "SEP, and this model's texts are not"
        )
    ids = {role: tokenizer.special_ids.get(role) for role in ("unk", "pad", "sep", "mask")}
    ids["bos"] = before[0] if before else tokenizer.start_id
    ids["eos"] = after[0] if after else tokenizer.end_id
    if ids["eos"] is None and not embeds:
        raise unsupported(
            "it has no EOS token, so llama.cpp would end the text at an ordinary one",
            "Name one as eos_token in tokenizer_config.json.",
        )
    if tokenizer.unknown_id is not None:
        ids["unk"] = tokenizer.unknown_id
    if vocabulary.model == "bert":
        ids["sep"] = after[0]
        if ids["mask"] is None:  # llama.cpp would assume BERT's id, which may not exist
            ids["mask"] = ids["unk"]
    vocabulary.special_ids = {role: id_ for role, id_ in ids.items() if id_ is not None}
    vocabulary.add_bos, vocabulary.add_eos = bool(before), bool(after)
    # llama.cpp separates the texts of a pair by EOS, and then by SEP if this is set.
    vocabulary.add_sep = embeds and between == [*after, ids["sep"]]


def check_added_tokens(tokenizer: Tokenizer, spec: Spec, vocabulary: Vocabulary) -> None:
    """Check the options of added tokens. llama.cpp has none, and matches their exact text."""
    ignores_spaces = vocabulary.model == "bert" or vocabulary.remove_extra_whitespaces
    options = ["single_word"] if ignores_spaces else ["single_word", "lstrip", "rstrip"]
    changes_text = any(step["type"] != "NFC" for step in steps_of(spec.get("normalizer")))
    escapes_only = vocabulary.model == "llama" and not vocabulary.add_space_prefix
    normalized = []
    for token in spec["added_tokens"]:
        text, used = token["content"], [option for option in options if token[option]]
        # A special token occurs in a model's input only where the chat template writes it.
        if used and (not token["special"] or text in (tokenizer.chat_template or "")):
            raise unsupported(
                f"its added token {text!r} has the option {used[0]}, which a GGUF file cannot hold"
            )
        if token["normalized"] and not token["special"] and changes_text and not escapes_only:
            normalized.append(text)
    if normalized:
        vocabulary.differs_on(
            f"text with an added token such as {normalized[0]!r}, which it looks for before "
            "normalizing the text"
        )
    if reserved := vocabulary.reserved_ids():
        text = vocabulary.tokens[reserved[0]]
        vocabulary.differs_on(f"text that contains {text!r}, which it takes for a special token")
