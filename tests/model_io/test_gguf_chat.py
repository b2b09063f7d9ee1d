"""The chat settings in a GGUF file's metadata, and the Modelfile that is written from them."""

from pathlib import Path

import gguf
import pytest

from pretrainer.model_io.gguf.chat import add_chat
from pretrainer.model_io.gguf.modelfile import write_modelfile
from pretrainer.model_io.gguf.vocabulary import add_vocabulary
from pretrainer.tokenization.chat_templates import TEMPLATES
from pretrainer.tokenization.tokenizer import Tokenizer


def described(tokenizer, generation=None, name="model.gguf", architecture="llama", **keys):
    """Return the metadata of a model with this tokenizer, and the path of its Modelfile."""
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_context_length(32768)
    add_vocabulary(writer, tokenizer, tokenizer.size)
    add_chat(writer, tokenizer, generation or {})
    metadata = writer.kv_data[0]
    metadata |= {key: gguf.GGUFValue(x, gguf.GGUFValueType.STRING) for key, x in keys.items()}
    modelfile = write_modelfile(Path(name), metadata, tokenizer, 512)
    return {key: entry.value for key, entry in metadata.items()}, modelfile


@pytest.fixture
def chatml(tokenizer):
    return tokenizer.with_chat_template(*TEMPLATES["chatml"])


def test_a_second_export_into_a_folder_keeps_the_first_modelfile(tokenizer, chatml, capsys):
    _, first = described(tokenizer, name="base.gguf")
    text = first.read_text()
    _, second = described(chatml, name="chat.gguf")
    assert (first.name, second.name) == ("Modelfile", "chat.Modelfile")
    assert first.read_text() == text and "FROM ./chat.gguf\n" in second.read_text()
    assert "ollama create NAME -f chat.Modelfile" in capsys.readouterr().err


def test_only_an_unedited_modelfile_for_the_same_name_is_replaced(tokenizer, chatml):
    described(tokenizer)
    _, path = described(chatml)
    assert path.name == "Modelfile" and "<|im_start|>" in path.read_text()
    edited = path.read_bytes() + "SYSTEM Café\n".encode("latin-1")
    path.write_bytes(edited)
    Path("model.Modelfile").mkdir()
    assert described(tokenizer)[1].name == "model.2.Modelfile"
    assert path.read_bytes() == edited


def test_a_name_that_ollama_would_misread_gets_no_modelfile(tokenizer, capsys):
    assert described(tokenizer, name="a\u00a0b.gguf")[1] is None
    assert "no Modelfile" in capsys.readouterr().err and not Path("Modelfile").exists()


def test_named_templates_are_all_stored(chatml):
    source = TEMPLATES["chatml"].source
    files = chatml.files | {"additional_chat_templates/tool_use.jinja": b"T" + source.encode()}
    values, _ = described(Tokenizer(files))
    assert values["tokenizer.chat_template"] == source
    assert values["tokenizer.chat_template.tool_use"] == "T" + source


def test_a_turn_that_ends_in_plain_text_stops_ollama(tokenizer, capsys):
    source = r"{% for m in messages %}{{ m.role ~ ': ' ~ m.content ~ '\n' }}{% endfor %}assistant:"
    _, path = described(tokenizer.with_chat_template(source, []))
    assert 'PARAMETER stop """\nuser:"""\n' in path.read_text()
    assert r"Give llama.cpp '\nuser:' as a stop string" in capsys.readouterr().err


@pytest.mark.parametrize(
    "turn", ["loop.index ~ m.content", "m.content | replace('<', '&lt;')", "m.content ~ m.content"]
)
def test_a_template_that_cannot_be_translated_is_left_to_a_newer_ollama(tokenizer, capsys, turn):
    source = "{% for m in messages %}{{ " + turn + " }}{{ eos_token }}{% endfor %}"
    text = described(tokenizer.with_chat_template(source, []))[1].read_text()
    assert "TEMPLATE" not in text and "REQUIRES 0.30.0" in text
    assert "cannot express its chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "is_exact"),
    [
        ({"tokenizer.ggml.pre": "qwen2"}, True),
        ({"tokenizer.ggml.pre": "gpt-2"}, False),
        ({"tokenizer.ggml.pre": "qwen2", "qwen3.rope.scaling.type": "yarn"}, False),
    ],
)
def test_qwen3_names_the_first_ollama_that_runs_it_exactly(chatml, capsys, keys, is_exact):
    text = described(chatml, architecture="qwen3", **keys)[1].read_text()
    assert ("REQUIRES" not in text) == ("0.30.0" not in capsys.readouterr().err) == is_exact


def test_a_modernbert_names_the_first_ollama_that_loads_it(tokenizer, capsys):
    keys = {"modern-bert.pooling_type": "mean"}
    modelfile = described(tokenizer, architecture="modern-bert", **keys)[1]
    assert "\nREQUIRES 0.30.0\n" in modelfile.read_text()
    assert "An older one cannot load a ModernBERT." in capsys.readouterr().err


def test_stop_tokens_beyond_the_files_room_are_named(chatml, capsys):
    values, path = described(chatml, {"eos_token_id": list(range(40, 45))})
    assert values["tokenizer.ggml.eot_token_id"] == chatml.vocabulary["<|im_end|>"]
    last = chatml.id_to_token(44)
    assert f"no room for the stop tokens {last!r}." in capsys.readouterr().err
    assert f"PARAMETER stop {last}\n" in path.read_text()


@pytest.mark.parametrize(
    ("generation", "lines"),
    [
        ({}, ["repeat_penalty 1"]),
        ({"do_sample": False, "top_p": 0.5}, ["temperature 0.0", "repeat_penalty 1"]),
        ({"repetition_penalty": 1.05}, ["repeat_penalty 1.05", "repeat_last_n 32768"]),
        (
            {"do_sample": True, "top_p": 0.8},
            ["temperature 1.0", "top_k 50", "top_p 0.8", "min_p 0.0", "repeat_penalty 1"],
        ),
    ],
)
def test_sampling_follows_the_generation_config(tokenizer, generation, lines):
    text = described(tokenizer, generation)[1].read_text()
    written = [x.removeprefix("PARAMETER ") for x in text.splitlines() if x.startswith("PARAMETER")]
    assert written == ["num_ctx 4096", *lines, "stop <|endoftext|>"]


def test_what_llama_cpps_jinja_lacks_is_named(tokenizer, capsys):
    source = "{% for m in messages %}{{ m.content | center(9 // 2) ~ '| format **' }}{% endfor %}"
    described(tokenizer.with_chat_template(source, []))
    assert "uses the filter center and the operator //, which" in capsys.readouterr().err
