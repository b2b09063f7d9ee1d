"""Generate a corpus of invented words, and its tokenizer, so that nothing has to be downloaded."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import pretrainer

from qualification.workloads import TINY_VOCAB_SIZE

TEXT, TOKENIZER, TOKENS = "corpus.txt", "tokenizer", "tokens.npy"
SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
WORDS_PER_DOCUMENT = (100, 1500)


def write_text(path: Path, words: int, distinct_words: int) -> None:
    """Write one document a line, of about `words` words in all.

    Words follow Zipf's law, and every second one is decided by the word before it, so that a model
    has more to learn than frequencies.
    """
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 5, distinct_words)
    lexicon = np.array(["".join(rng.choice(SYLLABLES, length)) for length in lengths], dtype=object)
    cumulative = np.cumsum(1 / np.arange(1, distinct_words + 1))
    successors = rng.permutation(distinct_words)
    with path.open("w", encoding="utf-8") as file:
        while words > 0:
            pairs = int(rng.integers(*WORDS_PER_DOCUMENT)) // 2
            firsts = np.searchsorted(cumulative, rng.random(pairs) * cumulative[-1])
            document = np.stack([firsts, successors[firsts]], axis=1).ravel()
            file.write(" ".join(lexicon[document]) + ".\n")
            words -= len(document)


def prepare(folder: Path, tiny: bool) -> None:
    """Write the text, train a tokenizer on it, and tokenize it for Pretrainer and the baselines."""
    text = folder / TEXT
    if tiny:
        write_text(text, words=20_000, distinct_words=200)
    else:
        write_text(text, words=2_500_000, distinct_words=20_000)
    vocab_size = TINY_VOCAB_SIZE if tiny else 16_384
    pretrainer.train_tokenizer(text, folder / TOKENIZER, vocab_size=vocab_size, documents="line")
    pretrainer.prepare(None, *config_keys(folder))

    tokenizer = Tokenizer.from_file(str(folder / TOKENIZER / "tokenizer.json"))
    separator = tokenizer.token_to_id("<|endoftext|>")
    lines = text.read_text(encoding="utf-8").splitlines()
    documents = tokenizer.encode_batch_fast(lines, add_special_tokens=False)
    np.save(folder / TOKENS, np.concatenate([[separator, *x.ids] for x in documents]))


def config_keys(folder: Path) -> list[str]:
    """Return the overrides that make Pretrainer train on the prepared corpus."""
    return [
        f"data.train={folder / TEXT}",
        "data.documents=line",
        "data.isolate_documents=false",  # the peers attend across documents too
        f"tokenizer.path={folder / TOKENIZER}",
        "tokenizer.vocab_size=auto",
    ]


class Windows:
    """A dataset of windows of the prepared tokens, which repeats them without end."""

    def __init__(self, folder: Path, length: int) -> None:
        tokens = np.load(folder / TOKENS).astype(np.int64)
        self._windows = tokens[: len(tokens) // length * length].reshape(-1, length)

    def __len__(self) -> int:
        return 100_000  # more than any measurement reads

    def __getitem__(self, index: int) -> np.ndarray:
        return self._windows[index % len(self._windows)]
