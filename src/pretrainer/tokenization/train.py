"""Training vocabularies, reproducibly."""

import json
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, models, pre_tokenizers, trainers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.backends import byte_level, frame_with, whole_entries, word_pieces
from pretrainer.tokenization.config import Kind
from pretrainer.tokenization.pipelines import Pipeline, with_steps
from pretrainer.tokenization.tokenizer import Tokenizer

END = "<|endoftext|>"
FRAME_ROLES = ("pad", "cls", "sep")
MAX_SENTINELS = 100
MAX_VOCAB_SIZE = 2**24  # the trainers reserve about 70 bytes for each token that is asked for


def _bpe(
    texts: Sequence[str], size: int, special: list[str], spaced: bool, pipeline: Pipeline | None
) -> tokenizers.Tokenizer:
    backend = byte_level(models.BPE(), spaced)
    if pipeline:
        backend = with_steps(backend, pipeline)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _unigram(
    texts: Sequence[str], size: int, special: list[str], spaced: bool
) -> tokenizers.Tokenizer:
    draft = byte_level(models.Unigram(), spaced)
    trainer = trainers.UnigramTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    draft.train_from_iterator(texts, trainer)
    # Sums in hash order leave noise in the scores, and unseen bytes are ranked in hash order too.
    learnt = json.loads(draft.to_str())["model"]["vocab"][len(special) :]
    rarest = min(score for _, score in learnt) + 0.05
    pieces = [(piece, round(max(score, rarest), 2)) for piece, score in learnt]
    pieces.sort(key=lambda entry: (-entry[1], entry[0]))
    return byte_level(models.Unigram([(token, 0.0) for token in special] + pieces), spaced)


def _wordpiece(
    texts: Sequence[str], size: int, special: list[str], clean: bool, lowercase: bool
) -> tokenizers.Tokenizer:
    draft = word_pieces(models.WordPiece(), clean, lowercase)
    if clean:
        texts = [draft.normalizer.normalize_str(text) for text in texts]
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(text)
    # The library numbers `##x` entries in hash order and breaks ties by number, so we choose the
    # alphabet and number it first. The rarest characters become unknown if room is short.
    alphabet: dict[str, list[str]] = {}
    room = (size - len(special)) * 9 // 10
    for char in sorted(counts, key=lambda char: (-counts[char], char)):
        words = draft.pre_tokenizer.pre_tokenize_str(draft.normalizer.normalize_str(char * 2))
        entries = [[], [char, f"##{char}"], [char]][len(words)]
        if (room := room - len(entries)) < 0:
            break
        alphabet[char] = entries
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=special + [entry for entries in alphabet.values() for entry in entries],
        show_progress=False,
    )
    unknown = {ord(char): " " for char in counts.keys() - alphabet.keys()}
    draft.train_from_iterator((text.translate(unknown) for text in texts), trainer)
    return word_pieces(models.WordPiece(draft.get_vocab(), unk_token="[UNK]"), clean, lowercase)


def _commonest(
    texts: Sequence[str], size: int, special: list[str], kind: str
) -> tokenizers.Tokenizer:
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(
            text.strip() if kind == "char" else text.strip().replace("\n", " ").split(" ")
        )
    entries = sorted(counts.keys() - {"", *special}, key=lambda entry: (-counts[entry], entry))
    return whole_entries(kind, {x: n for n, x in enumerate([*special, *entries][:size])}, "[UNK]")


def _special_tokens(kind: Kind, roles: Sequence[str]) -> dict[str, str]:
    if kind in ("bpe", "unigram"):
        special = {"bos": END, "eos": END}
    else:
        special = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    special |= {role: f"<|{role}|>" for role in roles if role not in (*special, "sentinel")}
    ends = {"bos": "cls", "eos": "sep"}
    return special | {role: special[other] for role, other in ends.items() if other in special}


def train_tokenizer(
    texts: Sequence[str],
    kind: Kind,
    vocab_size: int,
    roles: Sequence[str] = (),
    lowercase: bool = True,
    pipeline: Pipeline | None = None,
) -> Tokenizer:
    """Learn up to `vocab_size` tokens, among them a special one for each of `roles`.

    With `sep` among them inputs are closed, and opened only with `cls`.
    Only `bert` heeds `lowercase`, and only `bpe` the `pipeline` that a model's type requires.
    """
    special, framed = _special_tokens(kind, roles), "sep" in roles
    tokens = list(dict.fromkeys(special.values()))
    if "decoder_start" in roles:  # as in Speech2Text, which takes the id 1 for padding
        tokens.insert(1, tokens.pop(tokens.index(special["pad"])))
    if "sentinel" in roles:
        count = min(MAX_SENTINELS, max(8, (vocab_size - 256) // 4))
        tokens += [f"<extra_id_{number}>" for number in range(count)]
    if vocab_size < (least := len(tokens) + {"bpe": 256, "unigram": 257}.get(kind, 16)):
        raise UserError(
            f"tokenizer.vocab_size: {vocab_size} has no room for the alphabet and the special "
            f"tokens of {kind}. Set it to {least} or more."
        )
    # No text yields more than this: each byte adds at most two alphabet entries and one merge.
    vocab_size = min(vocab_size, 2 * least + 4 * sum(len(text.encode()) for text in texts))
    if vocab_size > MAX_VOCAB_SIZE:
        raise UserError(
            f"tokenizer.vocab_size: at most {MAX_VOCAB_SIZE:,} tokens can be learnt. Lower it; "
            "large models have 32k to 256k."
        )
    if kind == "bpe":
        backend = _bpe(texts, vocab_size, tokens, framed, pipeline)
    elif kind == "unigram":
        backend = _unigram(texts, vocab_size, tokens, framed)
    elif kind in ("char", "space"):
        backend = _commonest(texts, vocab_size, tokens, kind)
    else:
        backend = _wordpiece(
            texts, vocab_size, tokens, kind == "bert", kind == "bert" and lowercase
        )
    # A mask or a sentinel stands for a word together with the space before it.
    blanks = {special.get("mask"), *(token for token in tokens if token not in special.values())}
    backend.add_special_tokens([AddedToken(x, lstrip=x in blanks, special=True) for x in tokens])
    if "sep" in special:
        opened = "cls" in roles or not framed
        frame_with(backend, special["cls"] if opened else None, special["sep"] if framed else None)
    return Tokenizer.from_backend(backend, special)
