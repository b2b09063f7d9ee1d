"""Chats with exported models in the real llama-server and the real Ollama."""

import functools
import json
import shutil
import string
import urllib.error
from pathlib import Path

import pytest
import tokenizers
import torch
from ollama_server import ollama_server
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from pretrainer.tokenization.backends import set_special_template
from pretrainer.tokenization.chat_templates import TEMPLATES
from pretrainer.tokenization.load import load_tokenizers
from pretrainer.tokenization.tokenizer import Tokenizer

from llama_cpp_server import llama_server, request
from support import hub_model, random_hf_model, succeed, thorough, train, with_thorough, write_jsonl

pytestmark = pytest.mark.integration


def turns(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    return [{"role": "system", "content": system}, *messages] if system else messages


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
FUNCTION = {"name": "tide", "description": "Marées <b>.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
CALLING = [*turns("Tide?"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
REASONING = [*turns("Why?"), {"role": "assistant", "content": "So.", "reasoning_content": "Hm"}]
LEARNT = turns("Who rows?", "My aunt rows.", "Where to?", "To the harbour.")
PROMPTS = [
    turns("Who rows?"),
    turns(" It's 2024,\n玉山 🙂 ", "A\r\n  b\n", "\nAnd?", system='Say """{{ .Prompt }}""" \\n.'),
    [*REASONING, *turns("Sure?")],
]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A function that returns the folder of a model that knows a few conversations by heart."""

    @functools.cache
    def trained_with(template, *overrides):
        folder = tmp_path_factory.mktemp("chat")
        records = [{"messages": x} for x in (LEARNT, REASONING)]
        records.append({"messages": CALLING, "tools": TOOLS})
        data = write_jsonl(folder / "chats.jsonl", records * 8)
        settings = ["objective=sft", f"objective.template={template}", "data.seq_len=384"]
        valid = write_jsonl(folder / "valid.jsonl", [{"messages": turns("Who?", "My aunt.")}])
        settings += [f"data.valid={valid}", "train.steps=80", "model.width=64", *overrides]
        train(data, folder / "run", *settings)
        return folder / "run" / "model"

    return trained_with


@pytest.fixture(scope="module")
def ollama():
    with ollama_server() as server:
        yield server


def export(model):
    """Export a model into the test's folder, and return the GGUF file and its Modelfile."""
    result = succeed("export", model, "my model.gguf", "--quantize", "f32")
    assert Path(result["modelfile"]).name == "Modelfile"
    return result["path"], result["modelfile"]


def with_tokenizer(model, change):
    """Copy a model, and apply `change` to its tokenizer."""
    folder = Path(shutil.copytree(model, "changed"))
    change(load_tokenizers(str(folder)).input_tokenizer).save(folder)
    return folder


def adding_bos(tokenizer):
    """Return a tokenizer that puts BOS before plain text, as those of Llama and Mistral do."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
    set_special_template(backend, tokenizer.id_to_token(tokenizer.start_id), None)
    return Tokenizer(tokenizer.files | {"tokenizer.json": backend.to_str().encode()})


def for_ollama(messages):
    renamed = {"reasoning_content": "thinking"}
    return [{renamed.get(key, key): value for key, value in x.items()} for x in messages]


def assert_same_prompts(model, server, ollama, prompts=PROMPTS):
    """Check both runtimes' prompts against the token ids from `transformers`."""
    reference = AutoTokenizer.from_pretrained(model)
    for messages in prompts:
        ids = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text = server.post("/apply-template", messages=messages)["prompt"]
        assert server.tokenize(text, add_special=True, parse_special=True) == ids
        # Ollama shows its prompt as text, and of its tokens only their number.
        assert ollama.prompt("tested", for_ollama(messages)) == text
        options = {"num_predict": 1, "temperature": 0}
        reply = ollama.post("/api/chat", "tested", messages=for_ollama(messages), options=options)
        assert reply["prompt_eval_count"] == len(ids)


@pytest.mark.parametrize("template", with_thorough(TEMPLATES, ["llama2", "llama3"]))
def test_a_chat_has_the_trained_prompt_and_stops_by_itself(chat_model, ollama, template):
    model = with_tokenizer(chat_model(template), adding_bos)
    path, modelfile = export(model)
    ollama.create("tested", modelfile)
    with llama_server(path) as server:
        assert_same_prompts(model, server, ollama)

        def ask(messages, **more):
            body = {"messages": messages, "temperature": 0, "max_tokens": 100, **more}
            return server.post("/v1/chat/completions", **body)

        # A client sends each reply back as it came, with any space that the model put before it.
        reference = AutoTokenizer.from_pretrained(model)
        ids = reference.apply_chat_template(LEARNT[:3], add_generation_prompt=True)["input_ids"]
        first = ask(LEARNT[:1])["choices"][0]
        second = ask([LEARNT[0], first["message"], LEARNT[2]])
        assert first["finish_reason"] == second["choices"][0]["finish_reason"] == "stop"
        assert second["choices"][0]["message"]["content"].strip() == "To the harbour."
        assert second["usage"]["prompt_tokens"] == len(ids)

        thought = ask(REASONING[:1])["choices"][0]["message"]
        assert (thought["reasoning_content"].strip(), thought["content"].strip()) == ("Hm", "So.")

        called = ask(CALLING[:1], tools=TOOLS)["choices"][0]
        assert called["finish_reason"] == "tool_calls"
        function = called["message"]["tool_calls"][0]["function"]
        assert function | {"arguments": json.loads(function["arguments"])} == CALL["function"]
        result = {"role": "tool", "content": "High."}
        expected = reference.apply_chat_template(
            [*CALLING, result], tools=TOOLS, add_generation_prompt=True
        )
        history = [CALLING[0], called["message"], result]
        text = server.post("/apply-template", messages=history, tools=TOOLS)["prompt"]
        assert server.tokenize(text, True, True) == expected["input_ids"]

    def chat(messages):
        options = {"temperature": 0, "num_predict": 100}
        return ollama.post("/api/chat", "tested", messages=messages, options=options)

    first = chat(LEARNT[:1])
    second = chat([LEARNT[0], first["message"], LEARNT[2]])
    assert first["done_reason"] == second["done_reason"] == "stop"
    assert second["message"]["content"].strip() == "To the harbour."
    assert second["prompt_eval_count"] == len(ids)
    thought = chat(REASONING[:1])["message"]
    assert (thought["thinking"].strip(), thought["content"].strip()) == ("Hm", "So.")


OWN_TEMPLATE = r'''
{%- for message in messages %}
  {%- if loop.first and message.role != 'system' %}
    {{- 'Say """\n" {{ .System }} \\n\u00a0\t' ~ pad_token }}
  {%- endif %}
  {%- if message.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% endif %}
  {{- '[' ~ message.role ~ ']\n' }}
  {%- generation %}{{ message.content.lstrip('\n') ~ eos_token }}{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '[assistant]\n' }}{% endif %}'''


def test_a_template_of_ones_own_keeps_its_text_and_its_tokens(chat_model, ollama):
    def change(tokenizer):
        tokenizer = tokenizer.with_settings(pad_token="<|im_start|>")
        return tokenizer.with_chat_template(f"{OWN_TEMPLATE}\n".replace("\n", "\r\n"), [])

    model = with_tokenizer(chat_model("chatml"), change)
    path, modelfile = export(model)
    ollama.create("tested", modelfile)
    with llama_server(path) as server:
        assert_same_prompts(model, server, ollama)
    with pytest.raises(urllib.error.HTTPError) as refusal:
        ollama.prompt("tested", [*LEARNT[:2], *turns("Hi", system="Late.")])
    assert "takes no such role" in refusal.value.__notes__[0]


def test_the_generation_config_sets_stop_tokens_and_sampling(chat_model, ollama):
    model = Path(shutil.copytree(chat_model("chatml"), "changed"))
    reference = AutoTokenizer.from_pretrained(model)
    stop = reference.convert_tokens_to_ids("Ġrows")
    config = {
        "eos_token_id": [40, 41, 42, stop],
        "do_sample": True,
        "temperature": 0.25,
        "top_k": 1,
    }
    (model / "generation_config.json").write_text(json.dumps(config))
    path, modelfile = export(model)
    ollama.create("tested", modelfile)
    with llama_server(path) as server:
        choice = server.post("/v1/chat/completions", messages=LEARNT[:1])["choices"][0]
        settings = request(f"{server.url}/props")["default_generation_settings"]["params"]
    # llama-server shows a stop token that is not a special token.
    assert choice["message"]["content"] == "My aunt rows"
    expected = {"temperature": 0.25, "top_k": 1, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    assert {key: settings[key] for key in expected} == expected
    assert settings["samplers"].index("temperature") < settings["samplers"].index("top_p")
    answer = ollama.post("/api/chat", "tested", messages=LEARNT[:1])
    assert answer["message"]["content"] == "My aunt"
    shown = [line.split() for line in ollama.post("/api/show", "tested")["parameters"].splitlines()]
    assert {key: float(value) for key, value in shown if key in expected} == expected


@pytest.mark.parametrize("scheme", ["first", *thorough("always")])
@pytest.mark.parametrize("template", ["plain start", *thorough("llama2", "chatml")])
def test_sentencepiece_gets_its_prefix_space_where_training_did(ollama, template, scheme):
    alphabet = ["▁", *string.ascii_letters]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *alphabet, "▁a"]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True)
    )
    backend.add_special_tokens(pieces[:3])
    if scheme == "first":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    else:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    special = {"unk": "<unk>", "bos": "<s>", "eos": "</s>"}
    plain = "{% for m in messages %}{{ m.role ~ ': ' ~ m.content ~ eos_token }}{% endfor %}"
    tokenizer = adding_bos(Tokenizer.from_backend(backend, special))
    tokenizer = tokenizer.with_chat_template(*TEMPLATES.get(template, (plain, [])))
    random_hf_model("llama", "model", tokenizer, max_position_embeddings=256)
    path, modelfile = export("model")
    ollama.create("tested", modelfile)
    with llama_server(path) as server:
        assert_same_prompts("model", server, ollama, PROMPTS[:2])


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        *thorough("model.family=llama", "model.family=gpt2", "model.family=bloom"),
        *thorough("model.family=nanochat model.logit_cap=0", "model.family=qwen2"),
        *thorough("model.family=mistral"),
    ],
)
def test_ollama_continues_a_text_with_a_base_models_probabilities(
    corpus, trained, ollama, overrides
):
    run = Path("run") if overrides else trained
    if overrides:
        train(corpus, run, "train.steps=100", *overrides.split())
    _, modelfile = export(run)
    assert "REQUIRES" not in Path(modelfile).read_text()
    ollama.create("tested", modelfile)
    reference = AutoTokenizer.from_pretrained(run / "model")
    model = AutoModelForCausalLM.from_pretrained(run / "model")
    prompt = "No. 107: Old Tomás counts the"
    ids = reference(prompt, return_tensors="pt")["input_ids"]
    greedy = model.generate(ids, max_new_tokens=4, do_sample=False)
    with torch.no_grad():
        expected = model(greedy).logits[0, ids.shape[1] - 1 : -1].log_softmax(-1).max(-1).values
    options = {"temperature": 0, "num_predict": len(expected)}
    reply = ollama.post("/api/generate", "tested", prompt=prompt, logprobs=True, options=options)
    assert reply["prompt_eval_count"] == ids.shape[1]
    assert reply["response"] == reference.decode(greedy[0, ids.shape[1] :])
    actual = [token["logprob"] for token in reply["logprobs"]]
    assert actual == pytest.approx(expected.tolist(), abs=0.02)


@pytest.mark.thorough
def test_ollama_embeds_with_an_exported_encoder(ollama):
    folder = hub_model("sentence-transformers/all-MiniLM-L6-v2")
    _, modelfile = export("sentence-transformers/all-MiniLM-L6-v2")
    assert "REQUIRES 0.30.0" in Path(modelfile).read_text()  # older ones misread accents
    ollama.create("tested", modelfile)
    text = "The ferry crosses the harbour."
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    expected = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.mean(1)
    actual = torch.tensor(ollama.post("/api/embed", "tested", input=text)["embeddings"])
    assert torch.cosine_similarity(actual, expected).item() > 0.9999
