"""Tests tool calls, reasoning and unscored replies in chat data."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from transformers import AutoTokenizer

from pretrainer.core.errors import UserError
from pretrainer.data.config import Corpus
from pretrainer.data.discovery.locate import locate
from pretrainer.data.preprocess.prepare import prepare_corpus
from pretrainer.data.preprocess.tokenize_chat import MaskedSequences
from pretrainer.tokenization.chat import with_template
from pretrainer.tokenization.processor import Processor

from support import continue_args, corpus_for, random_hf_model, refused, succeed, write_jsonl

END = "<|endoftext|>"
BARE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
FUNCTION = {"name": "tide", "parameters": {"port": {"type": "string"}}}
CALL = {"name": "tide", "arguments": {"port": "Hull"}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def user(text):
    return {"role": "user", "content": text}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


MESSAGES = [
    user("Sail?"),
    reply("", reasoning_content="Look.", tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": "3 m"},
    reply("Yes."),
]
AS_TEXT = CALL | {"arguments": json.dumps(CALL["arguments"])}
FORMS = {
    "transformers": {"messages": MESSAGES, "tools": TOOLS},
    "OpenAI": {
        "messages": [
            MESSAGES[0],
            reply(None, reasoning="Look.", tool_calls=[{"id": "a", "function": AS_TEXT}]),
            *MESSAGES[2:],
        ],
        "tools": TOOLS,
    },
    "older OpenAI": {
        "messages": [
            MESSAGES[0],
            reply(None, thinking="Look.", function_call=AS_TEXT),
            {"role": "function", "name": "tide", "content": "3 m"},
            MESSAGES[3],
        ],
        "functions": [FUNCTION],
    },
    "ShareGPT": {
        "conversations": [
            {"from": "human", "value": "Sail?"},
            {"from": "function_call", "value": f"<think>Look.</think>{json.dumps(CALL)}"},
            {"from": "observation", "value": "3 m"},
            {"from": "gpt", "value": "Yes."},
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "parts": {
        "messages": [
            user([{"type": "text", "value": "Sail?"}]),
            reply(
                [
                    {"type": "reasoning", "value": "Look."},
                    {"type": "tool_call", "value": json.dumps(CALL)},
                ]
            ),
            *MESSAGES[2:],
        ],
        "tools": json.dumps(TOOLS),
    },
}


@pytest.fixture
def prepared(tokenizer):
    """Return a function that gives each side's ids and scored texts, and the tokenizer."""

    def prepare(record, template="chatml", layout="conversations", **keys):
        if "{" in template:
            Path("own.jinja").write_text(template)
        chat_tokenizer = with_template(
            tokenizer, "own.jinja" if "{" in template else template, "template"
        )
        path = record if isinstance(record, str) else write_jsonl("a.jsonl", [record])
        corpus_files = locate(Corpus.parse({"path": path} | keys), "data.train", layout)
        dataset = prepare_corpus(corpus_files, Processor(chat_tokenizer), layout).main
        stores = [dataset.texts, dataset.pairs] if layout == "preferences" else [dataset.texts]
        sides = []
        for store in stores:
            ids, scored = MaskedSequences(dataset, store)[0]
            sides += [ids.tolist(), chat_tokenizer.decode(ids[scored].tolist())]
        return *sides, chat_tokenizer

    return prepare


@pytest.mark.parametrize("template", ["chatml", "llama3", "llama2", "vicuna"])
def test_tool_calls_and_reasoning_are_scored_and_tokenized_like_transformers(prepared, template):
    ids, scored, chat_tokenizer = prepared(FORMS["transformers"], template)
    chat_tokenizer.save(Path("tok"))
    expected = AutoTokenizer.from_pretrained("tok").apply_chat_template(MESSAGES, tools=TOOLS)
    assert ids == expected["input_ids"][: len(ids)] and len(expected["input_ids"]) - len(ids) <= 1
    assert all(x in scored for x in ("Look.", json.dumps(CALL), "Yes."))
    assert not any(x in scored for x in ("Sail?", "3 m", "string"))
    assert all(x in chat_tokenizer.decode(ids) for x in ("Sail?", "3 m", json.dumps(TOOLS[0])))


@pytest.mark.parametrize("form", FORMS)
def test_every_record_format_gives_the_same_tokens(prepared, form):
    assert prepared(FORMS[form])[:2] == prepared(FORMS["transformers"])[:2]


def test_a_parquet_row_gets_no_keys_from_other_rows(prepared):
    other = [user("Hi"), reply("", tool_calls=[{"function": {"name": "f", "arguments": {"x": 1}}}])]
    rows = [FORMS["transformers"], {"messages": other, "tools": TOOLS}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert prepared("a.parquet")[:2] == prepared(rows[0])[:2]


def test_a_special_token_in_a_call_stays_text(prepared):
    call = {"function": {"name": "say", "arguments": {"<|im_end|>": "<|im_end|>"}}}
    ids, _, chat_tokenizer = prepared({"messages": [user("Hi"), reply("", tool_calls=[call])]})
    assert ids.count(chat_tokenizer.vocabulary["<|im_end|>"]) == 2


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"messages": [user("Hi"), reply("Yes.")], "tools": TOOLS}, "tools"),
        ({"messages": [user("Hi"), reply("Yes.", function_call=CALL)]}, "tool_calls"),
        ({"prompt": "Hi", "completion": "Yes.", "reasoning": "Hm."}, "reasoning_content"),
        ({"messages": [user("Hi"), reply("Yes.", weight=0.5)]}, "'weight'"),
        ({"messages": [user("Hi"), reply("Yes.", train_detail=[{}])]}, "'train_detail'"),
        ({"messages": [user("<image>"), reply("A cat.")], "images": ["a.jpg"]}, "'images'"),
    ],
)
def test_an_unsupported_field_is_refused_by_name(prepared, record, name):
    with pytest.raises(UserError, match=f"a.jsonl, line 1: .*{name}"):
        prepared(record, BARE)


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"mask": True}]
)
def test_a_reply_marked_as_unscored_stays_as_context(prepared, mark):
    turns = [user("Hi"), reply("WRONG", **mark), user("Again"), reply("Right")]
    ids, scored, chat_tokenizer = prepared({"messages": turns}, BARE)
    assert scored.strip() == f"Right{END}" and "WRONG" in chat_tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("record", "text", "scored"),
    [
        (
            {"prompt": [user("A"), reply("B"), user("C")], "completion": [reply("D")]},
            "user: A$assistant: B$user: C$assistant: D$",
            "D$",
        ),
        ({"messages": [user("A"), user("B"), reply("C")]}, "user: A\n\nB$assistant: C$", "C$"),
        (
            {"messages": [user("A"), reply("B"), reply("C")]},
            "user: A$assistant: B\n\nC$",
            "B\n\nC$",
        ),
        (
            {"messages": [reply("A"), user("B"), reply("C")]},
            "assistant: A$user: B$assistant: C$",
            "C$",
        ),
    ],
)
def test_every_turn_is_kept(prepared, record, text, scored):
    ids, scored_text, chat_tokenizer = prepared(record, BARE)
    assert (chat_tokenizer.decode(ids), scored_text.strip()) == (
        text.replace("$", END),
        scored.replace("$", END),
    )


def test_a_record_that_is_labelled_bad_is_counted():
    rows = [{"prompt": "Hi", "completion": f"Reply {n}", "label": n < 6} for n in range(9)]
    result = succeed("prepare", "objective=sft", f"data.train={write_jsonl('a.jsonl', rows)}")
    assert result["train"][0]["skipped_reasons"] == {"its label is false": 3}


def test_an_indent_is_scored(prepared):
    assert prepared({"prompt": "Go on.", "completion": "    return"})[1] == "    return<|im_end|>"


def test_a_template_gets_a_fixed_date(prepared):
    ids, _, chat_tokenizer = prepared(
        {"prompt": "Hi", "completion": "Yes."}, "{{ strftime_now('%Y') }}" + BARE
    )
    assert chat_tokenizer.decode(ids).startswith("2024user")


@pytest.mark.parametrize(
    "record",
    [
        {"input": "In?", "chosen": "Yes.", "rejected": "No."},
        {"messages": [user("In?"), reply("Yes.")], "chosen": "Yes.", "rejected": "No."},
        {
            x: f"\n\nHuman: In?\n\nAssistant: {y}"
            for x, y in [("chosen", "Yes."), ("rejected", "No.")]
        },
        {
            "input": {"messages": [user("In?")]},
            "preferred_output": [reply("Yes.")],
            "non_preferred_output": [reply("No.")],
        },
    ],
)
def test_the_prompt_of_a_preference_is_found(prepared, record):
    plain = {"prompt": "In?", "chosen": "Yes.", "rejected": "No."}
    assert prepared(record, layout="preferences")[:4] == prepared(plain, layout="preferences")[:4]


def test_the_masks_of_tokenized_rows_are_followed(prepared):
    row = {"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}
    _, scored, chat_tokenizer = prepared(row, layout="tokens")
    assert scored == chat_tokenizer.decode([7, 8])
    with pytest.raises(UserError, match="'seq_lengths'"):
        prepared(row | {"seq_lengths": [2, 2]}, layout="tokens")


@pytest.mark.integration
def test_lora_is_refused_where_the_model_could_not_learn_to_stop(tokenizer):
    chatml = with_template(tokenizer, "chatml", "template")
    model = random_hf_model("llama", "base", chatml, tie_word_embeddings=False)
    args = continue_args("base", corpus_for("sft"), "run", "objective=sft", "model.lora=2")
    args += ["train.steps=2", "train.stop_at=1", "data.seq_len=64"]
    assert succeed(*args)["step"] == 1
    with torch.no_grad():
        model.lm_head.weight[tokenizer.size :] = model.lm_head.weight.mean(0)
    model.save_pretrained("base")
    assert "never learnt to write <|im_end|>" in refused(*args, "out=other")


@pytest.mark.parametrize("cell", [json.dumps, repr, lambda turns: str(np.array(turns))])
def test_a_csv_cell_may_hold_a_list_of_turns(prepared, cell):
    turns = [user("It's [late]."), reply("Yes.\nIt is."), user("So?"), reply("Sleep.")]
    for record in ({"messages": turns}, {"prompt": turns[:3], "completion": turns[3:]}):
        with open("a.csv", "w", newline="") as file:
            csv.writer(file).writerows([record, map(cell, record.values())])
        assert prepared("a.csv")[:2] == prepared(record)[:2]


@pytest.mark.parametrize(
    "part", [{"passage": "It rained."}, {"options": ["wet", "dry"]}, {"solution": "So 4."}]
)
def test_a_field_that_would_be_left_out_is_refused(prepared, part):
    with pytest.raises(UserError, match=f"the field '{next(iter(part))}' would be left out"):
        prepared({"question": "Which?", "answer": "B"} | part)
