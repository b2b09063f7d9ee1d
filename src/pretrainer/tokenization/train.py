"""Training tokenizers deterministically: the same texts always give the same vocabulary."""

import json
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, trainers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.backends import (
    byte_level_backend,
    set_special_template,
    word_level_backend,
    wordpiece_backend,
)
from pretrainer.tokenization.config import TokenizerKind
from pretrainer.tokenization.pipelines import Pipeline, with_pipeline
from pretrainer.tokenization.tokenizer import Tokenizer

END_OF_TEXT = "<|endoftext|>"
TEMPLATE_ROLES = ("pad", "cls", "sep")  # needed to pad inputs and to enclose them in special tokens
MAX_SENTINELS = 100
MAX_VOCAB_SIZE = 2**24  # the trainers reserve about 70 bytes for each token that is asked for


def _train_bpe(
    texts: Sequence[str],
    size: int,
    special: list[str],
    prefix_space: bool,
    pipeline: Pipeline | None,
) -> tokenizers.Tokenizer:
    backend = byte_level_backend(models.BPE(), prefix_space)
    if pipeline:
        backend = with_pipeline(backend, pipeline)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _train_unigram(
    texts: Sequence[str], size: int, special: list[str], prefix_space: bool
) -> tokenizers.Tokenizer:
    draft = byte_level_backend(models.Unigram(), prefix_space)
    trainer = trainers.UnigramTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    draft.train_from_iterator(texts, trainer)
    # The trainer sums scores and ranks unseen bytes in hash order, which varies between runs.
    # Clamping, rounding and sorting remove that noise.
    learnt = json.loads(draft.to_str())["model"]["vocab"][len(special) :]
    rarest = min(score for _, score in learnt) + 0.05
    pieces = [(piece, round(max(score, rarest), 2)) for piece, score in learnt]
    pieces.sort(key=lambda entry: (-entry[1], entry[0]))
    return byte_level_backend(
        models.Unigram([(token, 0.0) for token in special] + pieces), prefix_space
    )


def _train_wordpiece(
    texts: Sequence[str], size: int, special: list[str], clean: bool, lowercase: bool
) -> tokenizers.Tokenizer:
    draft = wordpiece_backend(models.WordPiece(), clean, lowercase)
    if clean:
        texts = [draft.normalizer.normalize_str(text) for text in texts]
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    # The library numbers `##x` entries in hash order and breaks ties by id, so the alphabet is
    # chosen and numbered here first. If it does not fit, the rarest characters become unknown.
    alphabet: dict[str, list[str]] = {}
    room = (size - len(special)) * 9 // 10
    for char in sorted(counts, key=lambda char: (-counts[char], char)):
        words = draft.pre_tokenizer.pre_tokenize_str(draft.normalizer.normalize_str(char * 2))
        # Doubled, whitespace gives no word, a letter one, and punctuation or a Han character two.
        entries = [[], [char, f"##{char}"], [char]][len(words)]
        room -= len(entries)
        if room < 0:
            break
        alphabet[char] = entries
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=special + [entry for entries in alphabet.values() for entry in entries],
        show_progress=False,
    )
    unknown = {ord(char): " " for char in counts.keys() - alphabet.keys()}
    draft.train_from_iterator((text.translate(unknown) for text in texts), trainer)
    return wordpiece_backend(
        models.WordPiece(draft.get_vocab(), unk_token="[UNK]"), clean, lowercase
    )


def _train_word_level(
    texts: Sequence[str], size: int, special: list[str], kind: str
) -> tokenizers.Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        stripped = text.strip()
        counts.update(stripped if kind == "char" else stripped.replace("\n", " ").split(" "))
    entries = sorted(counts.keys() - {"", *special}, key=lambda entry: (-counts[entry], entry))
    vocabulary = {token: index for index, token in enumerate([*special, *entries][:size])}
    return word_level_backend(kind, vocabulary, "[UNK]")


def _special_tokens(kind: TokenizerKind, roles: Sequence[str]) -> dict[str, str]:
    """Map each role to its token: the usual roles for this kind of tokenizer, and `roles`."""
    if kind in ("bpe", "unigram"):
        special = {"bos": END_OF_TEXT, "eos": END_OF_TEXT}
    else:
        special = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    special |= {role: f"<|{role}|>" for role in roles if role not in (*special, "sentinel")}
    ends = {"bos": "cls", "eos": "sep"}
    return special | {role: special[other] for role, other in ends.items() if other in special}


def train_tokenizer(
    texts: Sequence[str],
    kind: TokenizerKind,
    vocab_size: int,
    roles: Sequence[str] = (),
    lowercase: bool = True,
    pipeline: Pipeline | None = None,
) -> Tokenizer:
    """Train a tokenizer of up to `vocab_size` tokens, with a special token for each of `roles`.

    If `roles` has `sep`, inputs end with SEP, and start with CLS only if `roles` has `cls` too.
    `lowercase` applies only to `bert`. `pipeline`, which some model types require, applies only to
    `bpe`.
    """
    special = _special_tokens(kind, roles)
    adds_end = "sep" in roles
    tokens = list(dict.fromkeys(special.values()))
    if "decoder_start" in roles:  # as in Speech2Text, which takes the id 1 for padding
        tokens.insert(1, tokens.pop(tokens.index(special["pad"])))
    if "sentinel" in roles:
        count = min(MAX_SENTINELS, max(8, (vocab_size - 256) // 4))
        tokens += [f"<extra_id_{number}>" for number in range(count)]
    min_size = len(tokens) + {"bpe": 256, "unigram": 257}.get(kind, 16)
    if vocab_size < min_size:
        raise UserError(
            f"tokenizer.vocab_size: {vocab_size} has no room for the alphabet and the special "
            f"tokens of {kind}. Set it to {min_size} or more."
        )
    # No text yields more than this: each byte adds at most two alphabet entries and one merge.
    vocab_size = min(vocab_size, 2 * min_size + 4 * sum(len(text.encode()) for text in texts))
    if vocab_size > MAX_VOCAB_SIZE:
        raise UserError(
            f"tokenizer.vocab_size: at most {MAX_VOCAB_SIZE:,} tokens can be learnt. Lower it; "
            "large models have 32k to 256k."
        )
    if kind == "bpe":
        backend = _train_bpe(texts, vocab_size, tokens, adds_end, pipeline)
    elif kind == "unigram":
        backend = _train_unigram(texts, vocab_size, tokens, adds_end)
    elif kind in ("char", "space"):
        backend = _train_word_level(texts, vocab_size, tokens, kind)
    else:
        is_bert = kind == "bert"
        backend = _train_wordpiece(texts, vocab_size, tokens, is_bert, is_bert and lowercase)
    # A mask or a sentinel stands for a word together with the space before it.
    lstrip = {special.get("mask"), *(token for token in tokens if token not in special.values())}
    backend.add_special_tokens([AddedToken(x, lstrip=x in lstrip, special=True) for x in tokens])
    if "sep" in special:
        start = special["cls"] if "cls" in roles or not adds_end else None
        set_special_template(backend, start, special["sep"] if adds_end else None)
    return Tokenizer.from_backend(backend, special)
