"""Our tokenizers under that tool's names, built from a script's `args`."""

from collections.abc import Iterable
from typing import Any, ClassVar

from pretrainer.compat.tencentpretrain import vocabulary
from pretrainer.compat.tencentpretrain.flags import TextFlags
from pretrainer.compat.tencentpretrain.settings import Settings
from pretrainer.tokenization.vocab_files import virtual


class Tokenizer:
    """`native` does the work. As there, no special token is added."""

    kind: ClassVar[str] = "bert"

    def __init__(self, args: Any, is_src: bool = True) -> None:
        side = "" if is_src else "tgt_"
        settings = Settings.of(args, TextFlags.model_fields).overridden(
            {f"{side}tokenizer": self.kind}
        )
        self.native = vocabulary.load(settings, side)
        self.vocab: Any = dict(sorted(self.native.vocabulary.items(), key=lambda entry: entry[1]))
        self.inv_vocab = {number: token for token, number in self.vocab.items()}
        self.sp_model = None
        if path := getattr(settings, f"{side}spm_model_path"):
            from sentencepiece import SentencePieceProcessor

            self.sp_model = SentencePieceProcessor(model_file=path)

    def tokenize(self, text: str) -> list[str]:
        return self.convert_ids_to_tokens(self.native.encode(text))

    def convert_tokens_to_ids(self, tokens: Iterable[str]) -> list[int]:
        """A token that the vocabulary lacks is the unknown one."""
        unknown = self.native.unknown_id
        return [self.vocab[x] if unknown is None else self.vocab.get(x, unknown) for x in tokens]

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [self.inv_vocab[int(number)] for number in ids]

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
        """As there, two spaces in a row have an unknown word between them. `native` has none."""
        words = text.strip().split(" ")
        return self.convert_ids_to_tokens(self.convert_tokens_to_ids(words)) if use_vocab else words


class BPETokenizer(Tokenizer):
    kind = "bpe"


class XLMRobertaTokenizer(Tokenizer):
    kind = "xlmroberta"


class HFPreTrainedTokenizer(Tokenizer):
    kind = "hfpretrained"


class VirtualTokenizer(Tokenizer):
    def __init__(self, args: Any = None, is_src: bool = True) -> None:
        self.native, self.vocab, self.inv_vocab, self.sp_model = virtual(), [], {}, None

    def tokenize(self, text: str) -> list[str]:
        return []


class ImageTokenizer(VirtualTokenizer):
    def __init__(self, args: Any, is_src: bool = True) -> None:
        super().__init__()
        self.vocab = range(args.image_tokenizer["image_vocab_size"])


class TextImageTokenizer(BertTokenizer):
    """An image's codes follow the text's tokens, from the id `vocab_bias` on."""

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
