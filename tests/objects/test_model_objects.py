"""A model object is stored with the weights that it has in memory, and is left unchanged."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import pretrainer
from pretrainer import UserError
from pretrainer.core.objects import is_same_object, object_folder
from pretrainer.model_io.load.pretrained import find_model
from pretrainer.model_io.load.weights import load_weights
from pretrainer.training.load_config import load_config

from support import logits, random_hf_model, thorough

peft = pytest.importorskip("peft")
TOKENS = torch.arange(2, 14)[None]


def stored(model, tokenizer=None):
    return load_config({"model.path": model, "tokenizer.path": tokenizer}, data=False).model.path


def assert_same_logits(model):
    """Compare the object's logits with those of its stored copy in Pretrainer's own layers."""
    with torch.no_grad():
        ours = logits(load_weights(find_model(stored(model))), TOKENS)
        torch.testing.assert_close(ours, model(TOKENS).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture
def llama(tokenizer):
    random_hf_model("llama", "base", tokenizer, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_pretrained("base")


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [
        ("llama", "CausalLM", {"tie_word_embeddings": True}),
        ("bert", "MaskedLM", {}),
        *thorough(
            ("gpt2", "CausalLM", {}),
            ("mixtral", "CausalLM", {}),
            ("gpt_neox", "CausalLM", {}),
            ("t5", "Seq2SeqLM", {"d_ff": 48, "decoder_start_token_id": 0}),
            ("bart", "Seq2SeqLM", {"decoder_attention_heads": 4, "decoder_layers": 1}),
            ("modernbert", "SequenceClassification", {}),
        ),
    ],
)
def test_the_copy_is_what_save_pretrained_writes(model_type, kind, settings):
    model = random_hf_model(model_type, "unused", kind=kind, **settings).to(torch.bfloat16)
    config, seed = model.config.to_dict(), torch.get_rng_state()
    folder = object_folder(stored(model))
    assert model.config.to_dict() == config and torch.equal(torch.get_rng_state(), seed)
    model.save_pretrained("saved")
    ours, theirs = (load_file(Path(x, "model.safetensors")) for x in (folder, "saved"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    ours, theirs = (json.loads(Path(x, "config.json").read_text()) for x in (folder, "saved"))
    assert ours == theirs


def test_the_weights_in_memory_count_and_the_origin_gives_the_tokenizer(llama, tokenizer):
    before = stored(llama)
    llama.model.norm.weight.data *= 2
    assert not is_same_object(stored(llama), before) and before.endswith("/base")
    assert_same_logits(llama)
    assert find_model(stored(llama)).require_tokenizer().vocabulary == tokenizer.vocabulary


def test_an_equal_model_is_the_same_object_wherever_it_came_from(llama):
    before = stored(llama)
    rebuilt = transformers.LlamaForCausalLM(copy.deepcopy(llama.config))
    rebuilt.load_state_dict(llama.state_dict())
    rebuilt.config.use_cache = False
    shutil.rmtree("base")
    assert is_same_object(stored(rebuilt), before)


def test_resized_embeddings_need_their_tokenizer(llama, corpus):
    extended = transformers.AutoTokenizer.from_pretrained("base")
    extended.add_tokens(["<heron>"])
    llama.resize_token_embeddings(len(extended), mean_resizing=False)
    config = {"model.path": llama, "data.train": corpus}
    with pytest.raises(UserError, match=r"has no tokenizer\. Name it with tokenizer\.path"):
        pretrainer.prepare(config)
    assert pretrainer.prepare(config | {"tokenizer.path": extended})["vocab_size"] == len(extended)
    assert_same_logits(llama)


def test_a_tokenizer_is_the_same_after_a_call_that_pads_and_truncates(llama):
    tokenizer = pretrainer.load_tokenizer("base")
    before = load_config({"tokenizer.path": tokenizer}, data=False).tokenizer.path
    tokenizer(["a heron", "b"], padding=True, truncation=True, max_length=3)
    assert load_config({"tokenizer.path": tokenizer}, data=False).tokenizer.path == before
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "q_proj"]},
    ],
)
def test_adapters_are_merged_into_the_copy_only(llama, settings):
    model = peft.get_peft_model(llama, peft.LoraConfig(r=2, **settings)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape)
    before = copy.deepcopy(model.state_dict())
    assert_same_logits(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with model.disable_adapter():
        assert_same_logits(model)


@pytest.mark.thorough
def test_wrappers_are_removed(llama):
    plain = stored(llama)
    llama.model.layers[0] = torch.compile(llama.model.layers[0])
    assert stored(torch.compile(torch.nn.DataParallel(llama))) == plain


def test_a_head_that_was_untied_by_hand_stays_its_own(llama):
    llama.lm_head.weight = torch.nn.Parameter(torch.randn_like(llama.lm_head.weight))
    assert_same_logits(llama)
    assert llama.config.tie_word_embeddings


def own_class(model):
    model.__class__ = type("Mine", (type(model),), {"__module__": "__main__"})


def soft_prompt(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to("meta"), "meta device or offloaded"),
        (lambda x: setattr(x.config, "quantization_config", {"bits": 4}), "it is quantized"),
        (lambda x: x.model.layers.__delitem__(1), "nothing as model.layers.1, where its config"),
        (lambda x: setattr(x.model.layers[0].mlp, "act_fn", torch.nn.ReLU()), "has ReLU as"),
        (lambda x: setattr(x.config, "intermediate_size", 7), "has the shape"),
        (lambda x: x.lm_head.weight.data.__setitem__(0, torch.nan), "holds a NaN"),
        (lambda x: x.lm_head, "expected a name, a `transformers` model"),
        (own_class, r"register_model\('llama', causal_lm=Mine\)"),
        (soft_prompt, "a learned prompt cannot be merged"),
    ],
)
def test_what_a_folder_cannot_hold_is_refused(llama, change, message):
    with pytest.raises(UserError, match=rf"model\.path: cannot use this \w+: .*{message}"):
        stored(change(llama) or llama)


def test_generate_evaluate_and_export_take_objects(llama, corpus):
    texts = corpus.read_text().splitlines()[:9]
    Path("few.txt").write_text("\n".join(texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    pretrainer.export(llama, "exported", tokenizer=tokenizer)
    ours, theirs = (load_file(f"{x}/model.safetensors") for x in ("exported", "base"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    expected = pretrainer.generate("base", "The", max_new_tokens=4)
    assert pretrainer.generate((llama, tokenizer), "The", max_new_tokens=4) == expected
    assert (
        pretrainer.evaluate(llama, texts)["loss"] == pretrainer.evaluate("base", "few.txt")["loss"]
    )


@pytest.mark.thorough
def test_a_sentence_transformer_keeps_its_modules(tokenizer):
    library = pytest.importorskip("sentence_transformers")
    random_hf_model("bert", "base", tokenizer, "MaskedLM")
    model = library.SentenceTransformer("base", device="cpu")
    model.tokenizer.pad_token = model.tokenizer.eos_token
    model[1].pooling_mode = "max"
    model[0].auto_model.embeddings.LayerNorm.weight.data *= 2
    ours = pretrainer.embed(model, ["A heron counts."])["embeddings"]
    theirs = model.encode(["A heron counts."], convert_to_tensor=True)
    torch.testing.assert_close(torch.tensor(ours), theirs, rtol=1e-4, atol=1e-4)


HERON = """
from transformers import LlamaConfig, LlamaForCausalLM

class HeronConfig(LlamaConfig):
    model_type = "heron_object"

class HeronForCausalLM(LlamaForCausalLM):
    config_class = HeronConfig
"""


@pytest.mark.thorough
def test_remote_code_is_copied_and_runs_only_if_trusted(llama, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    Path("base/heron.py").write_text(HERON)
    config = json.loads(Path("base/config.json").read_text()) | {"model_type": "heron_object"}
    classes = {"AutoConfig": "heron.HeronConfig", "AutoModelForCausalLM": "heron.HeronForCausalLM"}
    Path("base/config.json").write_text(json.dumps(config | {"auto_map": classes}))
    model = transformers.AutoModelForCausalLM.from_pretrained("base", trust_remote_code=True)
    reference = stored(model)
    shutil.rmtree("base")
    loaded = pretrainer.load_model(reference, trust_remote_code=True)
    assert type(loaded).__name__ == "HeronForCausalLM"
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)
