"""Extracting the text of HTML pages."""

import gzip
from pathlib import Path

import pytest
from selectolax.lexbor import LexborHTMLParser

from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.curation.sources.html import extract_page, html_to_text
from pretrainer.curation.sources.html_nesting import limit_nesting
from pretrainer.curation.sources.problems import NoText
from pretrainer.curation.sources.reading import find_sources, read_documents
from pretrainer.data.config import Corpus
from pretrainer.data.parts.split import FilePart

PROSE = [f"Paragraph {number} tells the reader one more thing about the matter, at some length, "
         "and with the commas and clauses that real prose has." for number in range(6)]  # fmt: skip
PARAGRAPHS = "".join(f"<p>{text}</p>" for text in PROSE)
MENU = "<ul>" + "".join(f"<li><a href=/{x}>Section {x}</a>" for x in range(9)) + "</ul>"
ARTICLE = f"""<title>News</title><body class=has-sidebar><div>{MENU}</div>
<div class=cookie-notice>We use cookies to follow you around, and hope that you agree to this.</div>
<div><article><h1>The headline</h1><div class=shareButtons>Share this</div>{PARAGRAPHS}
<div style="display: none">Hidden</div><script>f()</script></article>
<div id=comments>{"<p>A reader disagrees, and says so with a great many words.</p>" * 20}</div>
</div><footer>All rights reserved</footer>"""


@pytest.mark.parametrize("extractor", ["fast", "trafilatura"])
def test_an_article_is_kept_without_its_surroundings(extractor):
    page = extract_page(ARTICLE.encode(), extractor)
    assert page == ("\n".join(["The headline", *PROSE]), "News")


def test_all_text_keeps_what_is_visible():
    text = html_to_text(ARTICLE.encode(), "all_text")
    assert "- Section 8" in text and "All rights" in text
    assert "Hidden" not in text and "f()" not in text


def test_documentation_keeps_its_structure():
    page = f"""<nav>{MENU}</nav><main><h1><a href=#top>Guide</a><a href=#top>¶</a></h1><p>Read on.
    <section id=comments><h2>Comments</h2>{PARAGRAPHS}
    <pre>\nif a &lt; b:\n    <span class=comment># why</span>\n\n\treturn</pre></section>
    <section id=cookies><h2>Cookies</h2><aside class=footnote>A note.</aside>
    <ol start=3><li>One<ul><li><p>In<b>ner</b></ul><li>Two</ol>
    <ul><li><a href=a.html>Install</a><li><a href=b.html>Upgrade</a></ul>
    <table> <tr> <th>Key</th> <th>Default</th> <tr> <td><a href=k.html>size</a> <td><p>1</table>
    <p>Verse<br>
    two <math alttext="x^2"><mi>x</mi><mn>2</mn></math></section></main>"""
    assert html_to_text(page.encode()).split("\n") == [
        *("Guide", "Read on.", "Comments", *PROSE, "if a < b:", "    # why", "", "\treturn"),
        *("Cookies", "A note.", "3. One", "  - Inner", "4. Two", "- Install", "- Upgrade"),
        *("Key | Default", "size | 1", "Verse", "two $x^2$"),
    ]


def test_a_book_keeps_every_chapter():
    verse = "<div class=chapter><h2>II</h2><div>A short line</div><div>And another</div></div>"
    page = f"<h1>Book</h1>{MENU}<div class=chapter><h2>I</h2>{PARAGRAPHS}</div>{verse}"
    text = html_to_text(page.encode())
    assert text.startswith("Book\n") and text.endswith(
        f"{PROSE[-1]}\nII\nA short line\nAnd another"
    )


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("Hello", "Hello"),
        ("<h1>Hi</h1><div><p>One.</div><div>Two.</div><h2>End</h2>", "Hi\nOne.\nTwo.\nEnd"),
        ("<nav><a href=/>Home</a></nav><p>短文。", "短文。"),
        ("<div class=sidebar><p>Only this.</div>", "Only this."),
        ("<h1>Title</h1><div class=comment><p>The only text.</div>", "Title\nThe only text."),
        ("<p><a href=/x>Only a link</a>", "Only a link"),
        ("<div hidden><p>Shown by a script.</div>", "Shown by a script."),
        ('<?xml version="1.0"?><html><head><title/></head><body><p>XHTML</p></body>', "XHTML"),
    ],
)
def test_a_short_page_is_kept_whole(page, text):
    assert html_to_text(page.encode()) == text


@pytest.mark.parametrize(
    ("text", "encoding", "meta", "header"),
    [
        ("今天天氣很好，我們一起去公園散步。", "big5", "", ""),
        ("“Déjà vu”, said the café’s owner", "cp1252", "", ""),
        ("今天天氣很好，裏面", "cp950", "big5", ""),
        ("香港嘅", "big5hkscs", "big5", ""),
        ("朱镕基𠮷", "gb18030", "gb2312", ""),
        ("Привет", "cp1251", "utf-8", "windows-1251"),
        ("今日は①", "cp932", "shift_jis", ""),
        ("今日は", "iso2022_jp", "iso-2022-jp", ""),
        *[("臺灣", name, "big5", "") for name in ("utf-16", "utf-8-sig")],
    ],
)
def test_a_page_is_decoded_as_a_browser_does_it(text, encoding, meta, header):
    page = f"<html><head><meta charset='{meta}'></head><body><p>{text}".encode(encoding)
    assert extract_page(page, content_type=f"text/html; charset={header}").text == text


@pytest.mark.parametrize("encoding", ["utf-8", "big5"])
def test_a_stray_byte_costs_one_character(encoding):
    page = f"<meta charset={encoding}><p>臺灣 ? 天氣".encode(encoding).replace(b"?", b"\xe9")
    assert html_to_text(page) == "臺灣 \ufffd 天氣"


@pytest.mark.parametrize(
    ("encoding", "meta", "given"),
    [
        ("utf-8", "big5", "auto"),
        ("utf-8", "iso-8859-1", "big5"),
        ("big5", "big5", "auto"),
        ("big5", "utf-8", "cp950"),
        ("utf-16", "big5", "auto"),
    ],
)
def test_a_file_may_be_saved_in_another_encoding_than_it_declares(encoding, meta, given):
    Path("a.html").write_text(f"<meta charset={meta}><p>臺灣的天氣很好", encoding)
    corpus = Corpus(path="a.html", encoding=given)
    (file,) = find_sources(corpus).files
    (document,) = read_documents(FilePart(file, file.size), corpus, ExtractionKeys())
    assert document.text == "臺灣的天氣很好"


@pytest.mark.parametrize(
    "page",
    [
        "<div>x" * 20_000,
        "</div>" * 9000 + "<div><!-- </div> -->x" * 9000,
        "<table><tr><td>x" * 6000,
        "<p>" + "".join(f"<b id={number}>" for number in range(2000)) + "<p>x" * 2000,
    ],
    ids=["divs", "disguised", "tables", "formatting"],
)
def test_deep_nesting_is_flattened_and_loses_no_text(page):
    node = LexborHTMLParser(limit_nesting(page.encode())).body
    depth = 0
    while (node := node.last_child) is not None:
        depth += 1
    assert depth < 1100
    assert html_to_text(page.encode()).count("x") == page.count("x")


def test_a_tag_loses_its_attributes_if_it_has_too_many():
    page = "<p " + " ".join(f"a{number}='>'" for number in range(60_000)) + ">x"
    assert limit_nesting(page.encode()) == b"<p>x"


def test_binary_data_is_not_taken_for_a_page():
    with pytest.raises(NoText, match="binary"):
        html_to_text(gzip.compress(ARTICLE.encode()))
