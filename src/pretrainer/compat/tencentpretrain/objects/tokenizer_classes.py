"""TencentPretrain's tokenizer classes, built from a script's `args`."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pretrainer.compat.tencentpretrain import tokenizer_keys
from pretrainer.compat.tencentpretrain.flags import TokenizerFlags
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.tokenization.tokenizer import empty_tokenizer


class Tokenizer:
    """Wraps the Pretrainer tokenizer `native`. As in TencentPretrain, it adds no special tokens."""

    kind: ClassVar[str] = "bert"

    def __init__(self, args: Any, is_src: bool = True) -> None:
        side = "" if is_src else "tgt_"
        settings = Settings.from_args(args, TokenizerFlags.model_fields)
        settings = settings.with_overrides({f"{side}tokenizer": self.kind})
        self.native = tokenizer_keys.load_tokenizer(settings, side)
        self.vocab: Any = dict(sorted(self.native.vocabulary.items(), key=lambda entry: entry[1]))
        self.inv_vocab = {token_id: token for token, token_id in self.vocab.items()}
        self.sp_model = None
        if path := getattr(settings, f"{side}spm_model_path"):
            from sentencepiece import SentencePieceProcessor

            self.sp_model = SentencePieceProcessor(model_file=path)

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.native.encode(text))

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        """Look up each token. One that is not in the vocabulary gets the unknown token's id."""
        unknown = self.native.unknown_id
        return [self.vocab[x] if unknown is None else self.vocab.get(x, unknown) for x in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[int(token_id)] for token_id in ids]

    def decode(self, ids: Iterable[int]) -> str:
        return self.native.decode(list(map(int, ids)))


class BertTokenizer(Tokenizer):
    pass


class CharTokenizer(Tokenizer):
    kind = "char"

    def tokenize(self, text: str, use_vocab: bool = True) -> list[str]:
        return super().tokenize(text) if use_vocab else list(text.strip())


class SpaceTokenizer(Tokenizer):
    kind = "space"

    def tokenize(self, text: str, use_vocab: bool = True) -> list[str]:
        """Split at each space, so two in a row give an unknown token. `native` gives none there."""
        words = text.strip().split(" ")
        return self.convert_ids_to_tokens(self.convert_tokens_to_ids(words)) if use_vocab else words


class BPETokenizer(Tokenizer):
    kind = "bpe"


class XLMRobertaTokenizer(Tokenizer):
    kind = "xlmroberta"


class HFPreTrainedTokenizer(Tokenizer):
    kind = "hfpretrained"


class VirtualTokenizer(Tokenizer):
    """A placeholder with an empty vocabulary, for models that read no text."""

    def __init__(self, args: Any = None, is_src: bool = True) -> None:
        self.native = empty_tokenizer()
        self.vocab, self.inv_vocab = [], {}
        self.sp_model = None

    def tokenize(self, text: str) -> list[str]:
        return []


class ImageTokenizer(VirtualTokenizer):
    """A placeholder whose `vocab` has the size of the VQ codebook."""

    def __init__(self, args: Any, is_src: bool = True) -> None:
        super().__init__()
        self.vocab = range(args.image_tokenizer["image_vocab_size"])


class TextImageTokenizer(BertTokenizer):
    """A BERT vocabulary followed by an image's VQ tokens, whose ids start at `vocab_bias`."""

    def __init__(self, args: Any, is_src: bool = True) -> None:
        super().__init__(args, is_src)
        self.vocab_bias = len(self.vocab)
        for code in range(args.image_tokenizer["image_vocab_size"]):
            self.vocab[f"<code {code}>"] = self.vocab_bias + code
            self.inv_vocab[self.vocab_bias + code] = f"<code {code}>"


str2tokenizer = {
    "char": CharTokenizer,
    "space": SpaceTokenizer,
    "bert": BertTokenizer,
    "bpe": BPETokenizer,
    "xlmroberta": XLMRobertaTokenizer,
    "image": ImageTokenizer,
    "text_image": TextImageTokenizer,
    "virtual": VirtualTokenizer,
    "hfpretrained": HFPreTrainedTokenizer,
}
