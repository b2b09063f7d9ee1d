"""Splitting documents into sentences."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrainer.data.preprocess.sentence_split import split_sentences

from support import shared


@pytest.mark.parametrize(
    "marked",
    [
        "The ferry left. |Fog hid the shore! |Did it? |Yes.",
        "Mr. Brown met Dr. J. H. Watson at 3.15 p.m. on St. James Street. |They left.",
        "“Go!” she said. |“Why?” |He did not know. |So do I. |Then it rained.",
        "See Fig. 3 and No. 7. |The U.S. Army came, e.g. by sea.",
        "1. Preheat the oven\n|2. Wait",
        "他說：「好。」|我們走吧！|真的嗎？|版本 3.5 很好。",
    ],
)
def test_sentences_end_where_a_reader_ends_them(marked):
    expected = [sentence.strip() for sentence in marked.split("|")]
    assert list(split_sentences(marked.replace("|", ""))) == expected


def test_text_wrapped_at_a_margin_is_joined_first():
    text = "It was late. The ferry, which had been waiting since noon for the\ntide, left."
    assert [len(sentence.split()) for sentence in split_sentences(text)] == [3, 12]


@given(st.text(alphabet="aZ1 \n.!?。”「(", max_size=60))
def test_nothing_but_space_is_lost(text):
    assert "".join("".join(split_sentences(text)).split()) == "".join(text.split())


@pytest.mark.parametrize(("name", "low", "high"), [("english", 60, 160), ("zh-tw", 25, 70)])
def test_real_paragraphs_give_sentences_of_a_usual_length(name, low, high):
    text = shared(f"data/{name}/valid.txt").read_text(encoding="utf-8")
    sentences = list(split_sentences(text))
    assert low < len(text) / len(sentences) < high
    assert len(sentences) > 1.5 * text.count("\n")
