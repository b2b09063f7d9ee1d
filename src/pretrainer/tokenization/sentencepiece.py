"""Reading a SentencePiece model as an equal `tokenizers` one, which `transformers` then loads."""

from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, decoders, models, normalizers

from pretrainer.core.errors import UserError
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.train import open_with

SPACE = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
UNIGRAM, BPE = 1, 2
PROBES = (
    "The quick brown fox, 12.5%!",
    "  two  spaces\n\nand\ta tab ",
    "naïve ﬁ ①",
    "滷肉飯，𠊎 😀",
)


def _model(proto: Any) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == UNIGRAM:
        # Only normal and user-defined pieces match text, and the latter always win.
        lowest = min(piece.score for piece in proto.pieces)
        fixed = {USER_DEFINED: 0.0, NORMAL: None}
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


def _convert(proto: Any) -> tokenizers.Tokenizer:
    spec = proto.normalizer_spec
    steps: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    backend = tokenizers.Tokenizer(_model(proto))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    special = [piece.piece for piece in proto.pieces if piece.type in (UNKNOWN, CONTROL)]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return backend


def _keep_user_symbols(backend: tokenizers.Tokenizer, proto: Any) -> None:
    """BPE has no merges that reach user-defined symbols, so they are split off as whole words."""
    symbols = [piece.piece for piece in proto.pieces if piece.type == USER_DEFINED]
    if symbols and proto.trainer_spec.model_type == BPE:
        spelled = (
            "".join(f"\\x{{{ord(char):x}}}" for char in symbol)
            for symbol in sorted(symbols, key=len, reverse=True)
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            Regex("|".join(spelled)), "isolated"
        )
        backend.model.ignore_merges = True


def load_sentencepiece(path: Path) -> Tokenizer:
    try:
        original = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        proto = sentencepiece_model_pb2.ModelProto.FromString(original.serialized_model_proto())
    except (RuntimeError, ValueError):
        proto = None
    if proto is None or not proto.pieces:
        raise UserError(
            f"{path} is not a SentencePiece model. Name a tokenizer folder, a tokenizer.json, "
            "a SentencePiece .model file or a Hub name."
        )
    backend = _convert(proto)
    _keep_user_symbols(backend, proto)
    ids = {role: getattr(original, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
    special = {role: original.id_to_piece(index) for role, index in ids.items() if index >= 0}
    if "bos" in special:
        open_with(backend, special["bos"])
    tokenizer = Tokenizer.from_backend(backend, special)
    for text in PROBES:
        if tokenizer.encode(text) != original.encode(text):
            raise UserError(
                f"{path} uses SentencePiece options that `transformers` cannot reproduce: "
                f"{text!r} would get other ids. Use a Unigram or BPE model with prefix spaces."
            )
    return tokenizer
