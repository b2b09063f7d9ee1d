"""Tokenizers from vocabulary files, against TencentPretrain's ids and `transformers`."""

import json
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer

from pretrainer import UserError
from pretrainer.tokenization.config import TokenizerConfig
from pretrainer.tokenization.load import load_configured_tokenizers
from pretrainer.tokenization.tokenizer import Tokenizer

from support import hub_model, refused, shared, stories, succeed, thorough, train_args

SAMPLES = [*stories(8), "Ünïcödé ΟΔΟΣ, 滷肉飯！ don't 1,000.5"]
SPECIAL = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"


def load(path, **keys) -> Tokenizer:
    return load_configured_tokenizers(
        str(path), TokenizerConfig(path=path, **keys), "tokenizer"
    ).tokenizer


@pytest.mark.parametrize("name", ["char", "space", "bert-cased", "bert-uncased", "bpe"])
def test_ids_match_tencentpretrain(name):
    folder, kind = shared(f"fixtures/tencentpretrain/tokenizers/{name}"), name.partition("-")[0]
    keys = {"lowercase": name == "bert-uncased"} if kind == "bert" else {}
    tokenizer = load(folder / "vocab.txt", kind=kind, **keys)
    for case in json.loads((folder / "expected.json").read_text(encoding="utf-8")):
        text, expected = case["text"], case["ids"]
        if kind == "space":
            # TencentPretrain reads "" as an unknown word, and "[CLS]" in a text as a special token.
            if "\n" in text.strip() or "[CLS]" in text:
                continue
            expected = [
                n for n, word in zip(expected, text.strip().split(" "), strict=True) if word
            ]
        assert tokenizer.encode(text) == expected, text


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "file", "keys"),
    [
        ("google-bert/bert-base-uncased", "vocab.txt", {}),
        ("google-bert/bert-base-cased", "vocab.txt", {}),
        ("FacebookAI/roberta-base", "vocab.json", {}),
        *thorough(
            ("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model", {"kind": "xlmroberta"})
        ),
    ],
)
def test_real_vocabulary_files_give_the_ids_of_transformers(name, file, keys):
    folder = hub_model(name, weights=False)
    tokenizer = load(folder / file, **keys).with_end_token()
    hf_tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.size, tokenizer.special_ids["mask"]) == (
        len(hf_tokenizer),
        hf_tokenizer.mask_token_id,
    )
    for text in SAMPLES:
        expected = hf_tokenizer.encode(text.replace("ΟΔΟΣ", "οδος") if "uncased" in name else text)
        assert [
            *tokenizer.special_template.before,
            *tokenizer.encode(text),
            *tokenizer.special_template.after,
        ] == expected


def test_xlm_roberta_renumbers_sentencepiece_ids_as_fairseq_does():
    """The ids start with <s>, <pad>, </s> and <unk>, and end with <mask>."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(stories(60)), model_prefix="spm", vocab_size=60, minloglevel=2
    )
    original = sentencepiece.SentencePieceProcessor("spm.model")
    tokenizer = load("spm.model", kind="xlmroberta").with_end_token()
    assert (tokenizer.size, tokenizer.special_ids["mask"]) == (62, 61)
    assert [*tokenizer.special_template.before, *tokenizer.special_template.after] == [0, 2]
    for text in SAMPLES:
        expected = [3 if n == original.unk_id() else n + 1 for n in original.encode(text)]
        assert tokenizer.encode(text) == expected


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_an_id_is_a_line_number_even_with_repeats_and_counts(encoding, end):
    Path("v.txt").write_text(SPECIAL + "a 90\nb\t7\na 3\nc\n", encoding=encoding, newline=end)
    tokenizer = load("v.txt", kind="space")
    assert (tokenizer.size, tokenizer.encode("a b c d [SEP]")) == (9, [7, 6, 8, 1, 1])


def test_one_added_name_does_not_make_a_vocabulary_cased(capsys):
    Path("v.txt").write_text(SPECIAL + "\n".join([*"abcdefghijklmnopqrstuvwxyz", "Taiwan"]))
    assert load("v.txt", kind="bert").encode("B") == [6]
    assert "tokenizer.lowercase" in capsys.readouterr().err


@pytest.mark.integration
def test_special_tokens_can_be_named_and_travel_with_the_model():
    Path("v.txt").write_text("<0>\n<odd>\n<go>\n<stop>\n<gap>\na\nb\n")
    Path("a.txt").write_text("a b a b\n" * 20)
    args = ["train", "objective=mlm", "data.train=a.txt", "out=run", "train.steps=1"]
    args += ["tokenizer={path: v.txt, kind: space}"]
    assert "has no [UNK]" in refused(*args)
    roles = "tokenizer.special_tokens={unk_token: <odd>, cls: <go>, sep: <stop>, mask: MASK}"
    assert "special_tokens.mask: 'MASK' is not in the vocabulary" in refused(*args, roles)
    succeed(*args, roles.replace("MASK", "<gap>"))
    hf_tokenizer = AutoTokenizer.from_pretrained("run/model")
    assert hf_tokenizer.encode(f"a {hf_tokenizer.mask_token} b") == [2, 5, 4, 6, 3]


def test_files_that_would_be_misread_are_refused(corpus):
    Path("v.txt").write_text(SPECIAL + "a\nb\nab\n")
    with pytest.raises(UserError, match="does not say how to split"):
        load("v.txt")
    Path("merges.txt").write_text("#version: 0.2\na b\nb a\n")
    with pytest.raises(UserError, match=r"merges\.txt, line 3"):
        load("v.txt", kind="bpe")
    Path("v.txt").write_text(SPECIAL + "\n".join("a" * n for n in range(1, 20)))
    Path("merges.txt").write_text("#version: 0.2\na a\n")
    with pytest.raises(UserError, match="no merge makes 17 of"):
        load("v.txt", kind="bpe")
    Path("v.TXT").write_text("token\tcount\n[UNK]\t0\na\t5\nb\t3\n")
    with pytest.raises(UserError, match="line 1: this header"):
        load("v.TXT", kind="bert")
    assert "virtual has no tokens" in refused(*train_args(corpus, "run", "tokenizer.kind=virtual"))
