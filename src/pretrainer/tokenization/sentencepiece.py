"""Converting a SentencePiece model to an equivalent `tokenizers` one for `transformers`."""

import unicodedata
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.backends import set_special_template
from pretrainer.tokenization.tokenizer import Tokenizer

SPACE = "▁"
GRAPHEME_BREAK = "\U000e0001"  # a disused control character, which ends a grapheme
EXTRA_SPACES = r"\A +| +\z|(?<= ) +"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
UNIGRAM, BPE = 1, 2
PROBES = (
    "The quick brown fox, 12.5%!",
    "  two  spaces\n\nand\ta tab ",
    "naïve ﬁ ①",
    "滷肉飯，𠊎 😀",
    unicodedata.normalize("NFD", "Tiếng Việt rất đẹp, 한국어"),
    "ｶﾞｷﾞ ﾊﾟﾝ مُحَمَّد",
)


def _convert_model(proto: Any) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == UNIGRAM:
        # Only normal and user-defined pieces match text, and the latter always win.
        lowest = min(piece.score for piece in proto.pieces)
        fixed = {USER_DEFINED: 0.0}
        scores = [
            (piece.piece, piece.score if piece.type == NORMAL else fixed.get(piece.type, lowest))
            for piece in proto.pieces
        ]
        return models.Unigram(scores, spec.unk_id, spec.byte_fallback)
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    normal = sorted((p for p in proto.pieces if p.type == NORMAL), key=lambda p: -p.score)
    merges = [
        (piece.piece[:cut], piece.piece[cut:])
        for piece in normal
        for cut in range(1, len(piece.piece))
        if piece.piece[:cut] in ids and piece.piece[cut:] in ids
    ]
    unknown = proto.pieces[spec.unk_id].piece
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback
    )


def _character_map(spec: Any) -> list[Any]:
    """Return normalizers that reproduce SentencePiece's precompiled character map.

    `tokenizers` looks up a whole grapheme, and drops the rest of it when its first character
    matches. So combining marks are split off for the lookup, and then composed wherever
    SentencePiece's NFKC would compose them.
    """
    lookup = normalizers.Precompiled(spec.precompiled_charsmap)
    if "nfkc" not in spec.name:
        return [lookup]
    combining, composed = _composing_characters()
    marks = r"[\p{M}\x{ff9e}\x{ff9f}\x{200c}\x{200d}]"
    return [
        normalizers.Replace(Regex(rf"(?<=[\s\S])(?={marks})"), GRAPHEME_BREAK),
        lookup,
        normalizers.Replace(Regex(rf"(?<![{composed}]){GRAPHEME_BREAK}(?=[{combining}])"), ""),
        normalizers.NFC(),
        normalizers.Replace(GRAPHEME_BREAK, ""),
    ]


@cache
def _composing_characters() -> tuple[str, str]:
    """Return the combining marks that NFC joins to a letter, and the letters that result."""
    combining: set[str] = set()
    composed = []
    for letter in map(chr, range(0x3100)):
        parts = unicodedata.normalize("NFD", letter)
        if len(parts) > 1 and unicodedata.normalize("NFC", letter) == letter:
            combining.update(parts[1:])
            composed.append(letter)
    return "".join(sorted(combining)), "".join(composed)


def _convert_pipeline(proto: Any) -> tokenizers.Tokenizer:
    spec = proto.normalizer_spec
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps += _character_map(spec)
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(EXTRA_SPACES), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    backend = tokenizers.Tokenizer(_convert_model(proto))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    special = [piece.piece for piece in proto.pieces if piece.type in (UNKNOWN, CONTROL)]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return backend


def _keep_user_symbols(backend: tokenizers.Tokenizer, proto: Any) -> None:
    """Split off a BPE model's user-defined symbols as whole words, since no merge makes them."""
    symbols = [piece.piece for piece in proto.pieces if piece.type == USER_DEFINED]
    if symbols and proto.trainer_spec.model_type == BPE:
        patterns = (
            "".join(f"\\x{{{ord(char):x}}}" for char in symbol)
            for symbol in sorted(symbols, key=len, reverse=True)
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            Regex("|".join(patterns)), "isolated"
        )
        backend.model.ignore_merges = True


def _renumber_as_xlm_roberta(proto: Any) -> dict[str, str]:
    """Put fairseq's four special tokens first and the mask last, and return their roles."""
    roles = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
    piece = type(proto.pieces[0])
    special = [piece(piece=x, type=UNKNOWN if x == "<unk>" else CONTROL) for x in roles.values()]
    rest = [
        piece(piece=old.piece, score=old.score, type=old.type)
        for old in proto.pieces
        if old.piece not in roles.values() and old.type != UNKNOWN
    ]
    del proto.pieces[:]
    proto.pieces.extend([*special[:4], *rest, special[4]])
    proto.trainer_spec.unk_id = 3
    return roles | {"cls": "<s>", "sep": "</s>"}


def _renumber(proto: Any, ids: Mapping[str, int]) -> dict[str, str]:
    """Put the pieces in the order of `ids`, and return the roles of fairseq's special tokens."""
    roles = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
    piece = type(proto.pieces[0])
    known = {old.piece: (old.score, old.type) for old in proto.pieces}
    known |= {x: (0, UNKNOWN if x == "<unk>" else CONTROL) for x in roles.values()}
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("the ids of its vocabulary have gaps")
    del proto.pieces[:]
    for text in sorted(ids, key=ids.__getitem__):
        score, piece_type = known.get(text, (0, CONTROL))
        proto.pieces.append(piece(piece=text, score=score, type=piece_type))
    proto.trainer_spec.unk_id = ids["<unk>"]
    return roles


def load_sentencepiece(
    path: Path, xlm_roberta: bool = False, ids: Mapping[str, int] | None = None
) -> Tokenizer:
    """Load a SentencePiece model, and check on probe texts that the conversion keeps its ids.

    `xlm_roberta` renumbers the pieces as XLM-RoBERTa does. `ids` renumbers them from a fairseq
    vocabulary, and inputs then get EOS but no BOS, as in Speech2Text.
    """
    try:
        original = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        proto = sentencepiece_model_pb2.ModelProto.FromString(original.serialized_model_proto())
    except (RuntimeError, ValueError):
        proto = None
    if proto is None or not proto.pieces:
        raise UserError(
            f"{path} is not a SentencePiece model. Name a tokenizer folder, a tokenizer.json, "
            "a SentencePiece .model file, a vocabulary in a .txt file or a Hub name."
        )
    role_ids = {role: getattr(original, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    special = {role: original.id_to_piece(index) for role, index in role_ids.items() if index >= 0}
    if ids:
        special = _renumber(proto, ids)
    elif xlm_roberta:
        special = _renumber_as_xlm_roberta(proto)
    backend = _convert_pipeline(proto)
    _keep_user_symbols(backend, proto)
    if ids:
        set_special_template(backend, None, special["eos"])
    elif "bos" in special:
        set_special_template(backend, special["bos"], special.get("sep"))
    tokenizer = Tokenizer.from_backend(backend, special)
    for text in PROBES:
        pieces = map(original.id_to_piece, original.encode(text))
        expected = [tokenizer.vocabulary.get(piece, tokenizer.unknown_id) for piece in pieces]
        if tokenizer.encode(text) != expected:
            raise UserError(
                f"{path} uses SentencePiece options that `transformers` cannot reproduce: "
                f"{text!r} would get other ids. Use a Unigram or BPE model with prefix spaces."
            )
    return tokenizer
