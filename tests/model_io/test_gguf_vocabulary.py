"""Tokenizers in GGUF files: the real llama.cpp gives the ids of `transformers`, or we refuse."""

import io
import json
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
from gguf_vocabulary import served
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from pretrainer.core.errors import UserError
from pretrainer.model_io.gguf.vocabulary import add_vocabulary
from pretrainer.tokenization.backends import byte_level_backend, set_special_template
from pretrainer.tokenization.extend import extend_tokenizer
from pretrainer.tokenization.load import load_tokenizer
from pretrainer.tokenization.pipelines import runtime_pipeline
from pretrainer.tokenization.tokenizer import Tokenizer
from pretrainer.tokenization.train import train_tokenizer

from support import hub_model, stories, thorough, with_thorough

CHINESE = ["渡船在夜裡穿過港口，燈籠一盞一盞亮起。", "我的阿姨數著九顆石頭（共 1,024 元）！"]
TEXTS = [
    "The ferry crosses the harbour; it's Tomás's, and THEY'LL say I'M late.",
    "def count(stones):\n    if stones >= 12345:\n\t\treturn stones[0]  # 3.14\n\n\n",
    "two  spaces,   three   9 and a CRLF\r\n\r\nnext/\nline \n ",
    "kites 😀 and 👩‍👩‍👧 fly… “far”\u00a0away\u3000from aCamelCase ½",
    *CHINESE,
]
MARKS = "Toma\u0301s, नमस्ते and 한국어"
# The test texts are in the corpus, so that a wrong split of their words changes their ids.
CORPUS = [*stories(60), *[*TEXTS, MARKS] * 8]
WITHOUT_CHINESE = [text for text in CORPUS if text not in CHINESE]

# The patterns as they stand in these models' tokenizer.json.
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN2 = _ENDINGS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
QWEN35 = _ENDINGS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES
LLAMA3 = _ENDINGS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)
LLAMA2_OPTIONS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def byte_level(splitter, ignore_merges=False, use_regex=False, corpus=CORPUS):
    if isinstance(splitter, str):
        splitter = pre_tokenizers.Split(Regex(splitter), "isolated")
    backend = tokenizers.Tokenizer(models.BPE(ignore_merges=ignore_merges))
    # Merges that are learnt across words show any split that llama.cpp misses.
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet}
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [splitter, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)]
    )
    backend.decoder = decoders.ByteLevel()
    set_special_template(backend, "<s>", None)
    return Tokenizer.from_backend(backend, {"bos": "<s>", "eos": "</s>"})


def sentencepiece_model(corpus=CORPUS, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus),
        model_writer=model,
        vocab_size=600,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    Path("tokenizer.model").write_bytes(model.getvalue())
    return load_tokenizer("tokenizer.model")


def llama2_from_transformers():
    """Return the tokenizer that `transformers` builds from the model, with its Metaspace step."""
    sentencepiece_model(**LLAMA2_OPTIONS)
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    Path("tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(".")


def extended(base):
    result = extend_tokenizer(base, CHINESE * 4 + ["lanterns ferrying 燈籠"] * 4, 150, "base")
    assert max(result.tokenizer.encode(CHINESE[0])) >= base.size
    return result.tokenizer


def edited(tokenizer, *added, **steps):
    backend = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
    backend.add_tokens(list(added))
    for name, step in steps.items():
        setattr(backend, name, step)
    return Tokenizer(tokenizer.files | {"tokenizer.json": backend.to_str().encode()})


def trained(kind="bpe", roles=(), **options):
    return train_tokenizer(CORPUS, kind, 600, roles, **options)


def converted(tokenizer, rows=None, **options):
    writer = gguf.GGUFWriter(None, "llama")
    return add_vocabulary(writer, tokenizer, rows or tokenizer.size, **options)


# For each case: the name that the file must give, and a function that makes the tokenizer.
CAUSAL = {
    "trained": ("gpt-2", trained),
    "trained for qwen3": ("qwen2", lambda: trained(pipeline=runtime_pipeline("qwen3", 2))),
    "no merges": ("gpt-2", lambda: train_tokenizer(CORPUS, "bpe", 257)),
    "smollm": ("smollm", lambda: byte_level(pre_tokenizers.Digits(True), use_regex=True)),
    "qwen2": ("qwen2", lambda: byte_level(QWEN2)),
    "qwen3.5": ("qwen35", lambda: byte_level(QWEN35)),
    "llama3": ("llama-bpe", lambda: byte_level(LLAMA3, ignore_merges=True)),
    "olmo2": ("dbrx", lambda: byte_level(pre_tokenizers.Split(Regex(LLAMA3), "removed", True))),
    "bloom": ("bloom", lambda: byte_level(BLOOM)),
    "tekken": ("tekken", lambda: byte_level(TEKKEN, ignore_merges=True)),
    "extended": ("qwen2", lambda: extended(byte_level(QWEN2, corpus=WITHOUT_CHINESE))),
    "added": ("gpt-2", lambda: edited(trained(), "the harbour", "    ", "燈籠")),
    "llama2": ("llama", lambda: sentencepiece_model(**LLAMA2_OPTIONS)),
    "llama2 from transformers": ("llama", llama2_from_transformers),
    "llama2 extended": (
        "llama",
        lambda: extended(sentencepiece_model(WITHOUT_CHINESE, **LLAMA2_OPTIONS)),
    ),
    "gemma": (
        "llama",
        lambda: sentencepiece_model(
            **LLAMA2_OPTIONS, add_dummy_prefix=False, user_defined_symbols=["▁▁▁", "\t", "stones"]
        ),
    ),
    "gemma added": (
        "llama",
        lambda: edited(
            sentencepiece_model(**LLAMA2_OPTIONS, add_dummy_prefix=False),
            AddedToken("▁▁", normalized=False),
            AddedToken("the harbour", normalized=True),
            AddedToken("▁far", normalized=True),
        ),
    ),
    "unigram": ("t5", sentencepiece_model),
    "unigram extended": ("t5", lambda: extended(sentencepiece_model(WITHOUT_CHINESE))),
}


def reference_for(tokenizer):
    tokenizer.save(Path("saved"))
    return AutoTokenizer.from_pretrained("saved")


@pytest.mark.integration
@pytest.mark.parametrize(
    "case", with_thorough(CAUSAL, ["qwen3.5", "olmo2", "llama2", "unigram extended"])
)
def test_a_prompt_gets_the_ids_of_transformers_and_decodes_to_the_same_text(case):
    name, make = CAUSAL[case]
    tokenizer = make()
    reference = reference_for(tokenizer)
    with served(tokenizer, "model.gguf") as (server, vocabulary):
        assert name in (vocabulary.pre, vocabulary.model)
        for text in TEXTS if case == "tekken" else [*TEXTS, MARKS]:
            ids = server.tokenize(text, add_special=True)
            assert ids == reference(text)["input_ids"] == tokenizer.encode_prompt(text)
            ids = tokenizer.encode(text)
            decoded = server.post("/detokenize", tokens=ids)["content"]
            # The server keeps the prefix space, since a reply continues its prompt.
            assert decoded == " " * vocabulary.add_space_prefix + reference.decode(ids)


@pytest.mark.integration
@pytest.mark.parametrize("extend", [False, *thorough(True)])
def test_wordpiece_gets_the_ids_of_transformers(extend):
    corpus = WITHOUT_CHINESE if extend else CORPUS
    tokenizer = train_tokenizer(corpus, "bert", 500, ("pad", "cls", "sep", "mask"))
    tokenizer = extended(tokenizer) if extend else tokenizer
    reference = reference_for(tokenizer)
    with served(tokenizer, "model.gguf", embeds=True) as (server, vocabulary):
        for text in [*TEXTS, "ÉCOLE ## ##s zzzжж\x07 [MASK] [UNK]"]:
            assert server.tokenize(text, True, True) == reference(text)["input_ids"]
        assert server.tokenize(MARKS, True) != reference(MARKS)["input_ids"]
        assert "Korean, combining marks" in vocabulary.differences[0]


@pytest.mark.thorough
@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_published_tokenizers_get_the_ids_of_transformers(name):
    folder = hub_model(name, weights=False)
    reference = AutoTokenizer.from_pretrained(folder)
    with served(load_tokenizer(str(folder)), "model.gguf", embeds=True) as (server, _):
        for text in TEXTS:
            assert server.tokenize(text, add_special=True) == reference(text)["input_ids"]


@pytest.mark.integration
def test_special_tokens_are_parsed_only_on_demand_whatever_the_models_name():
    tokenizer = sentencepiece_model(**LLAMA2_OPTIONS)
    text = "The tide</s>\n the ferry<s>crosses"
    with served(tokenizer, "model.gguf", name="Delphi-3") as (server, vocabulary):
        assert server.tokenize(text, True, True) == reference_for(tokenizer)(text)["input_ids"]
        assert server.tokenize(text) == tokenizer.encode(text)
        assert not vocabulary.differences


@pytest.mark.integration
def test_tokens_that_the_tokenizer_never_gives_stay_out_of_llama_cpps_ids():
    letters = {token: n for n, token in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    # The ids have holes, and two tokens spell what llama.cpp reserves and what fills a hole.
    words = letters | {"</s>": 260, "[PAD257]": 261, "<|end|>": 262}
    backend = byte_level_backend(models.BPE(words, []))
    backend.add_special_tokens(["<|end|>"])
    tokenizer = Tokenizer.from_backend(backend, {"eos": "<|end|>"})
    text = "<s>old</s> [PAD257]"
    with served(tokenizer, "bytes.gguf") as (server, _):
        assert server.tokenize(text + "<|end|>", True, True) == [*tokenizer.encode(text), 262]

    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"abc", "ab", "bc", "abc", "ca"]
    merges = [("b", "c"), ("a", "b"), ("ab", "c")]  # so "abc" stays a + bc, and "ca" has no merge
    model = models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Replace(" ", "▁")
    tokenizer = Tokenizer.from_backend(backend, {"eos": "</s>"})
    with served(tokenizer, "pieces.gguf") as (server, _):
        assert server.tokenize("abc ca ab") == tokenizer.encode("abc ca ab")


def test_the_token_after_a_text_is_added_only_for_embeddings():
    tokenizer = byte_level(QWEN2).with_end_token()
    assert (converted(tokenizer).add_bos, converted(tokenizer).add_eos) == (True, False)
    assert converted(tokenizer, embeds=True).add_eos


def test_known_differences_are_stated():
    def differences(tokenizer):
        return " ".join(converted(tokenizer).differences)

    assert differences(trained()) == ""
    assert "NFC" in differences(edited(trained(), normalizer=normalizers.NFC()))
    llama2 = llama2_from_transformers()
    assert "starts with a space" in differences(llama2)
    assert "after a special" in differences(llama2)
    assert "not a chat" in differences(llama2.with_chat_template("{{ messages }}", []))
    symbols = sentencepiece_model(**LLAMA2_OPTIONS, user_defined_symbols=["<sep>"])
    assert "'<sep>'" in differences(symbols)


ENCODER = ("pad", "cls", "sep")
REFUSED = {
    "tokenizer.kind=unigram": lambda: trained("unigram"),
    "tokenizer.kind=char": lambda: trained("char"),
    "keeps capitals": lambda: trained("bert", ENCODER, lowercase=False),
    "between CLS and SEP": lambda: trained("bert"),
    "Korean": lambda: train_tokenizer(["한국어 문장을 읽는다"] * 9, "bert", 80, ENCODER),
    "a space before each text": lambda: edited(trained(), normalizer=normalizers.Prepend(" ")),
    "normalizes text with NFKC": lambda: edited(trained(), normalizer=normalizers.NFKC()),
    "none of the patterns": lambda: byte_level(r"\w+"),
    "sets ignore_merges to true": lambda: byte_level(QWEN2, ignore_merges=True),
    "'ferry' has the option lstrip": lambda: edited(trained(), AddedToken("ferry", lstrip=True)),
    "normalizes characters": lambda: sentencepiece_model(model_type="bpe", byte_fallback=True),
    "it has no byte fallback": lambda: sentencepiece_model(
        **LLAMA2_OPTIONS | {"byte_fallback": False}
    ),
    "Unigram has no byte fallback": lambda: sentencepiece_model(byte_fallback=True),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_llama_cpp_cannot_reproduce_is_refused(reason):
    tokenizer = REFUSED[reason]()
    writer = gguf.GGUFWriter(None, "llama")
    with pytest.raises(UserError, match=reason):
        add_vocabulary(writer, tokenizer, tokenizer.size, embeds=True)
    assert list(writer.kv_data[0]) == ["general.architecture"]


def test_a_tokenizer_with_more_tokens_than_rows_is_refused():
    with pytest.raises(UserError, match="embeds only 300"):
        converted(trained(), rows=300)


def test_a_damaged_merge_is_found_although_no_encoder_is_built():
    files = trained().files
    spec = json.loads(files["tokenizer.json"])
    spec["model"]["merges"][3][1] = "missing"
    damaged = Tokenizer(files | {"tokenizer.json": json.dumps(spec).encode()}, lazy=True)
    with pytest.raises(UserError, match="does not fit its vocabulary"):
        converted(damaged)


LIGHT_LOAD = """
import json, sys
from pretrainer.tokenization.light_load import load_light_tokenizer
tokenizer = load_light_tokenizer(".")
heavy = sorted({"torch", "transformers"} & sys.modules.keys())
facts = [tokenizer.fingerprint, tokenizer.special_template, tokenizer.chat_template]
print(json.dumps([*facts, heavy]))
"""


@pytest.mark.integration
@pytest.mark.parametrize("is_export", [True, False])
def test_the_tokenizer_for_an_export_loads_without_transformers(is_export):
    if is_export:
        trained().with_chat_template("{{ messages }}", ["<|im_end|>"]).save(Path())
        Path("pretrainer.json").write_text("{}")
    else:
        llama2_from_transformers()
    result = subprocess.run([sys.executable, "-c", LIGHT_LOAD], capture_output=True, text=True)
    assert result.stderr == ""
    full = load_tokenizer(".")
    expected = [full.fingerprint, list(full.special_template), full.chat_template, []]
    assert json.loads(result.stdout) == expected
