import pytest


@pytest.fixture(scope="session")
def word_pieces(tmp_path_factory):
    from pretrainer.tokenization.config import TokenizerConfig
    from pretrainer.tokenization.vocab_files import load_vocab_file

    from task_files import WORDS

    path = tmp_path_factory.mktemp("vocabulary") / "vocab.txt"
    path.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS]))
    return load_vocab_file(path, TokenizerConfig())


@pytest.fixture(scope="session")
def bert(word_pieces, tmp_path_factory):
    from support import random_hf_model

    folder = tmp_path_factory.mktemp("bert")
    random_hf_model("bert", folder, word_pieces, "MaskedLM")
    return folder
