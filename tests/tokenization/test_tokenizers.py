"""Training, loading and saving tokenizers, compared with `transformers` and SentencePiece."""

import json
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

import pretrainer
from pretrainer.tokenization import tokenizer as module
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.train import train_tokenizer

from support import command, hub_model, refused, shared, stories, succeed

KINDS = ["bpe", "unigram", "wordpiece"]
RARE = "滷肉飯，“𠊎”ㄅㄆ……"
SAMPLES = [*stories(20, seed=5), RARE, "  spaced   out \n\n\tcode()", "Ünïcödé ﬁ ① 😀"]


def train_sentencepiece(kind, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(stories(300)),
        model_prefix="spm",
        model_type=kind,
        vocab_size=380 if options.get("byte_fallback") else 120,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_file="spm.model")


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_tokenizer_is_the_same_in_transformers(kind, corpus):
    result = succeed(
        "tokenizer", "train", "out", "--data", corpus, "--kind", kind, "--vocab-size", 300
    )
    hf_tokenizer, native = AutoTokenizer.from_pretrained("out"), load_tokenizer("out")
    assert result["vocab_size"] == len(hf_tokenizer) <= 300
    assert (hf_tokenizer.bos_token_id, hf_tokenizer.eos_token_id) == (
        native.start_id,
        native.end_id,
    )
    for text in SAMPLES:
        assert hf_tokenizer.encode(text, add_special_tokens=False) == native.encode(text)
        assert hf_tokenizer.encode(text) == native.encode_prompt(text)


@pytest.mark.parametrize("kind", KINDS)
def test_training_twice_gives_the_same_tokenizer(kind):
    assert len({train_tokenizer(stories(200), kind, 330).fingerprint for _ in range(3)}) == 1


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_byte_level_tokenizers_lose_nothing(kind):
    tokenizer = train_tokenizer(stories(50), kind, 300)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in SAMPLES] == SAMPLES


def test_wordpiece_reports_its_unknowns(corpus):
    succeed("tokenizer", "train", "out", "--data", corpus, "--kind", "wordpiece")
    Path("a.txt").write_text("the 滷肉飯\n" * 10, encoding="utf-8")
    (summary,) = succeed("prepare", "data.train=a.txt", "tokenizer.path=out")["train"]
    assert (summary["unknown_rate"], summary["tokens_per_character"]) == (3 / 4, 4 / 7)


def test_wordpiece_keeps_to_its_size_when_the_alphabet_is_larger():
    text = "".join(chr(0x4E00 + index % 900) for index in range(5000)) + " ab" * 900
    tokenizer = train_tokenizer([text], "wordpiece", 200)
    assert tokenizer.size <= 200 and len(tokenizer.encode("ab")) == 1


@pytest.mark.parametrize("kind", [*KINDS, "sentencepiece"])
def test_text_that_spells_a_special_token_stays_text(kind):
    text = "a <|endoftext|> b [SEP] c </s> <s> [CLS]"
    if kind == "sentencepiece":
        train_sentencepiece("unigram", byte_fallback=True)
        tokenizer = load_tokenizer("spm.model")
    else:
        tokenizer = train_tokenizer([text] * 50 + stories(50), kind, 400)
    assert not {tokenizer.start_id, tokenizer.end_id} & set(tokenizer.encode(text))


LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options", [{}, LLAMA, {"add_dummy_prefix": False, "user_defined_symbols": ["code()"]}]
)
def test_a_sentencepiece_model_keeps_its_ids_natively_and_in_transformers(kind, options, tmp_path):
    original = train_sentencepiece(kind, **options)
    native = load_tokenizer("spm.model")
    native.save(tmp_path / "saved")
    hf_tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    for text in SAMPLES:
        assert native.encode(text) == original.encode(text)
        assert hf_tokenizer.encode(text) == [original.bos_id(), *original.encode(text)]


def test_a_real_sentencepiece_model_keeps_its_ids_on_real_text():
    path = next(shared("fixtures/legacy-llama-run").rglob("tokenizer.model"))
    original = sentencepiece.SentencePieceProcessor(model_file=str(path))
    native = load_tokenizer(str(path))
    for language in ("english", "zh-tw"):
        text = shared(f"data/{language}/valid.txt").read_text(encoding="utf-8")[:50_000]
        assert native.encode(text) == original.encode(text)


@pytest.mark.parametrize("kind", [*KINDS, "sentencepiece"])
def test_a_long_text_in_chunks_gives_the_ids_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_CHARS", 5000)
    text = "\n".join(stories(300)) + RARE * 1500
    if kind == "sentencepiece":
        train_sentencepiece("bpe", **LLAMA)
        tokenizer = load_tokenizer("spm.model")
    else:
        tokenizer = train_tokenizer([text], kind, 400)
    chunks = list(tokenizer.split_long_text(text))
    assert len(chunks) > 5 and "".join(chunk + " " * spaces for chunk, spaces in chunks) == text
    assert [i for chunk, _ in chunks for i in tokenizer.encode(chunk)] == tokenizer.encode(text)


@pytest.mark.integration
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"]
)
def test_hub_tokenizers_give_the_ids_of_transformers_before_and_after_saving(name, tmp_path):
    hf_tokenizer = AutoTokenizer.from_pretrained(hub_model(name, weights=False))
    native = load_tokenizer(name)
    native.save(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert saved.eos_token_id == hf_tokenizer.eos_token_id
    assert set(saved.all_special_tokens) == set(hf_tokenizer.all_special_tokens)
    assert isinstance(native.settings.get("extra_special_tokens", {}), dict)  # for transformers 4
    for text in [*SAMPLES, " ".join(stories(100))]:
        assert native.encode(text) == hf_tokenizer.encode(text, add_special_tokens=False)
        assert saved.encode(text) == hf_tokenizer.encode(text)
    assert native.end_id not in native.encode("a </s> [SEP] <|endoftext|>")


def test_a_tokenizer_without_an_end_token_is_refused_before_any_data_is_written(
    corpus, tokenizer, empty_cache
):
    tokenizer.save(Path("bare"))
    Path("bare/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert "needs the eos token" in refused(
        "prepare", f"data.train={corpus}", "tokenizer.path=bare"
    )
    assert not (empty_cache / "tokens").exists()


def test_remote_code_does_not_run_unasked(corpus, tokenizer):
    tokenizer.save(Path("custom"))
    Path("custom/code.py").write_text("open('ran', 'w')")
    settings = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "code.Custom"]}}
    Path("custom/tokenizer_config.json").write_text(json.dumps(settings))
    message = refused("prepare", f"data.train={corpus}", "tokenizer.path=custom")
    assert "tokenizer.trust_remote_code=true" in message and not Path("ran").exists()


@pytest.mark.parametrize("name", ["junk.model", "junk.json", "./missing"])
def test_a_path_that_is_not_a_tokenizer_is_named(name, corpus):
    Path("junk.model").write_text("junk")
    Path("junk.json").write_text("{}")
    message = refused("prepare", f"data.train={corpus}", f"tokenizer.path={name}")
    assert message.startswith(f"tokenizer.path: {name}")


def save_edited(tokenizer, folder, **parts):
    tokenizer.save(Path(folder))
    path = Path(folder, "tokenizer.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | parts))


def test_a_file_on_which_the_library_panics_is_named(tokenizer, corpus):
    save_edited(tokenizer, "odd", normalizer={"type": "Precompiled", "precompiled_charsmap": None})
    Path("lone.json").write_bytes(Path("odd/tokenizer.json").read_bytes())
    for name in ("odd", "lone.json"):
        assert name in refused("prepare", f"data.train={corpus}", f"tokenizer.path={name}")


def test_a_tokenizer_without_an_unknown_token_loses_no_text_in_silence(tokenizer, corpus):
    args = ["prepare", f"data.train={corpus}", "data.seq_len=8", "tokenizer.path=own"]
    tokenizer.save(Path("own"))
    assert "leaves out" not in command(*args).err
    save_edited(tokenizer, "own", model={"type": "BPE", "vocab": {"a": 0, "e": 1}, "merges": []})
    assert "leaves out" in command(*args).err
    save_edited(tokenizer, "own", model={"type": "Unigram", "vocab": [["a", 0.0]], "unk_id": None})
    assert "no unknown token" in refused(*args)


def test_a_hub_tokenizer_gets_the_class_that_transformers_picks_by_its_name(tokenizer):
    name, home = "allenai/dolma2-tokenizer", Path("cache/models--allenai--dolma2-tokenizer")
    split = {"type": "FixedLength", "length": 3}
    stored = json.loads(tokenizer.files["tokenizer.json"])["pre_tokenizer"]
    folder = home / "snapshots" / ("c0" * 20)
    save_edited(
        tokenizer, folder, pre_tokenizer={"type": "Sequence", "pretokenizers": [split, stored]}
    )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (home / "refs").mkdir()
    (home / "refs/main").write_text(folder.name)
    hf_tokenizer = AutoTokenizer.from_pretrained(name, cache_dir="cache", local_files_only=True)
    text = " ".join(stories(20))
    assert hf_tokenizer.encode(text) != tokenizer.encode(text)
    assert load_tokenizer(str(folder)).encode(text) == hf_tokenizer.encode(text)
    assert pretrainer.load_tokenizer(folder).encode(text) == hf_tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_model_keeps_combining_marks(kind):
    texts = [
        "Tiếng Việt rất đẹp",
        "한국어 문장",
        "ｶﾞｷﾞ ﾊﾟﾝ",
        "مُحَمَّد أَهْلًا",
        "हिन्दी क़िला",
        "น้ำ ที่",
        "ê\u0323",
    ]
    texts += [unicodedata.normalize("NFD", text) for text in texts]
    options = {"vocab_size": 99, "hard_vocab_limit": False, "character_coverage": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix="m", model_type=kind, minloglevel=2, **options
    )
    original, native = sentencepiece.SentencePieceProcessor("m.model"), load_tokenizer("m.model")
    assert list(map(native.encode, texts)) == original.encode(texts)


def test_a_huge_vocabulary_takes_only_what_the_text_gives(corpus):
    assert (
        "enough for only"
        in command("prepare", f"data.train={corpus}", "tokenizer.vocab_size=1B").err
    )


def test_a_byte_level_token_is_shown_as_text(tokenizer):
    assert "".join(map(tokenizer.readable_token, tokenizer.encode(" the tide"))) == " the tide"
    assert "".join(map(tokenizer.readable_token, tokenizer.encode("山"))) == r"\xe5\xb1\xb1"


def test_added_tokens_are_looked_up_and_decoded_as_in_the_library():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.add_tokens(["Kite"])
    tokenizer = module.Tokenizer.from_backend(backend, {})
    assert tokenizer.id_to_token(2) == backend.id_to_token(2)
    assert tokenizer.decode(tokenizer.encode("aKITE")) == backend.decode([0, 2])
