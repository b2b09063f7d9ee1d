"""The token table of a GGUF file, which every kind of tokenizer fills."""

from dataclasses import dataclass, field

from gguf import TokenType

from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.vocabulary.pipeline import Spec
from pretrainer.tokenization.tokenizer import Tokenizer

# llama.cpp turns a token with one of these texts into a control token, whatever its type.
_RESERVED_TEXTS = frozenset(
    {"</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<PAD>", "[PAD]", "<REPO>"}
    | {"<PRE>", "<SUF>", "<MID>", "<|end|>", "<|endoftext|>", "<|im_end|>", "<end_of_turn>"}
)
_LOWEST_SCORE = -1e9


@dataclass
class Vocabulary:
    """A tokenizer in llama.cpp's terms. `tokens`, `types` and `scores` are indexed by id."""

    tokens: list[str]
    types: list[TokenType]
    serves_chats: bool = False  # whether the file gets a chat template
    model: str = ""  # llama.cpp's name for the algorithm: gpt2, llama, t5 or bert
    pre: str = "default"  # its name for the pattern that splits text into words
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    add_space_prefix: bool = False
    remove_extra_whitespaces: bool = False
    character_map: bytes = b""
    special_ids: dict[str, int] = field(default_factory=dict)  # by role, such as "eos"
    add_bos: bool = False
    add_eos: bool = False
    add_sep: bool = False
    differences: list[str] = field(default_factory=list)

    def ids_of(self, token_type: TokenType) -> list[int]:
        return [token_id for token_id, found in enumerate(self.types) if found == token_type]

    def hide(self, token_id: int) -> None:
        """Replace a token by a filler, which no text is encoded as and which prints nothing."""
        self.tokens[token_id] = _filler(token_id)
        self.types[token_id] = TokenType.UNUSED
        if self.scores:
            self.scores[token_id] = _LOWEST_SCORE

    def differs_on(self, text: str, advice: str = "") -> None:
        """Record a kind of text on which llama.cpp gives other ids, whatever the file says."""
        sentence = f"llama.cpp gives other token ids than transformers for {text}. {advice}"
        self.differences.append(sentence.strip())

    def reserved_ids(self) -> list[int]:
        """Return the ordinary tokens that llama.cpp takes for control tokens by their text."""
        return [n for n in self.ids_of(TokenType.NORMAL) if self.tokens[n] in _RESERVED_TEXTS]

    def make_unique(self) -> None:
        """Hide all but the last of equal tokens, since llama.cpp aborts on duplicates."""
        real = (n for n, found in enumerate(self.types) if found != TokenType.UNUSED)
        last_ids = {self.tokens[token_id]: token_id for token_id in real}
        for token_id, token in enumerate(self.tokens):
            # llama.cpp reads a token only up to a NUL, which can make it equal to another.
            if last_ids.get(token) != token_id or "\0" in token:
                self.hide(token_id)
                while self.tokens[token_id] in last_ids:
                    self.tokens[token_id] += "]"


def _filler(token_id: int) -> str:
    return f"[PAD{token_id}]"


def token_table(tokenizer: Tokenizer, spec: Spec, rows: int) -> Vocabulary:
    """Return the tokens and their types, with a filler for each of `rows` that has no token."""
    if tokenizer.size > rows:
        raise UserError(
            f"The tokenizer has ids up to {tokenizer.size - 1:,}, but the model embeds only "
            f"{rows:,} tokens. Use the tokenizer that the model was trained with."
        )
    tokens = [tokenizer.id_to_token(token_id) or "" for token_id in range(rows)]
    vocabulary = Vocabulary(tokens, [TokenType.NORMAL] * rows)
    added = {tokenizer.token_to_id(token["content"]): token for token in spec["added_tokens"]}
    roles = set(tokenizer.special_ids.values())
    for token_id, token in enumerate(tokens):
        if token_id in added:
            tokens[token_id] = added[token_id]["content"]  # as it is before normalization
        # llama.cpp looks for user-defined tokens in any text, and for control tokens on demand.
        if not token:
            vocabulary.hide(token_id)
        elif token_id in roles or (token_id in added and added[token_id]["special"]):
            vocabulary.types[token_id] = TokenType.CONTROL
        elif token_id in added:
            vocabulary.types[token_id] = TokenType.USER_DEFINED
    return vocabulary
