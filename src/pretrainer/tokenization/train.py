"""Training byte-level BPE, Unigram and WordPiece vocabularies, reproducibly."""

import json
from collections import Counter
from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.config import Kind
from pretrainer.tokenization.tokenizer import Tokenizer

END = "<|endoftext|>"


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _bpe(texts: Sequence[str], size: int, special: list[str]) -> tokenizers.Tokenizer:
    backend = _byte_level(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def _unigram(texts: Sequence[str], size: int, special: list[str]) -> tokenizers.Tokenizer:
    draft = _byte_level(models.Unigram())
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
    return _byte_level(models.Unigram([(token, 0.0) for token in special] + pieces))


def _word_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(
        clean_text=False, handle_chinese_chars=True, strip_accents=False, lowercase=False
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _wordpiece(texts: Sequence[str], size: int, special: list[str]) -> tokenizers.Tokenizer:
    draft = _word_level(models.WordPiece())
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
    return _word_level(models.WordPiece(draft.get_vocab(), unk_token="[UNK]"))


def train_tokenizer(
    texts: Sequence[str], kind: Kind, vocab_size: int, roles: Sequence[str] = ()
) -> Tokenizer:
    """Learn up to `vocab_size` tokens, among them a special one for each of `roles`."""
    if kind == "wordpiece":
        special = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        special |= {"bos": "[CLS]", "eos": "[SEP]"}
    else:
        special = {"bos": END, "eos": END}
    special |= {role: f"<|{role}|>" for role in roles if role not in special}
    tokens = list(dict.fromkeys(special.values()))
    if vocab_size < (least := len(tokens) + {"bpe": 256, "unigram": 257, "wordpiece": 16}[kind]):
        raise UserError(
            f"tokenizer.vocab_size: {vocab_size} has no room for the alphabet and the special "
            f"tokens of {kind}. Set it to {least} or more."
        )
    train = {"bpe": _bpe, "unigram": _unigram, "wordpiece": _wordpiece}[kind]
    backend = train(texts, vocab_size, tokens)
    backend.add_special_tokens(tokens)
    if kind == "wordpiece":
        open_with(backend, special["bos"])
    return Tokenizer.from_backend(backend, special)


def open_with(backend: tokenizers.Tokenizer, token: str) -> None:
    """Make `transformers` start its inputs with `token`, as documents start in training."""
    backend.post_processor = processors.TemplateProcessing(
        single=["start", "$A"],
        pair=["start", "$A", "start", "$B"],
        special_tokens=[{"id": "start", "ids": [backend.token_to_id(token)], "tokens": [token]}],
    )
