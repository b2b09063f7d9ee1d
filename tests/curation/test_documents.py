"""Extracting the text of PDF and Word files."""

import io
import zipfile
from pathlib import Path

import docx
import pytest

from pretrainer.curation.sources.config import ExtractionKeys
from pretrainer.curation.sources.pdf import join_lines
from pretrainer.curation.sources.reading import find_sources, read_documents
from pretrainer.data.config import Corpus
from pretrainer.data.parts.split import FilePart

IMAGE = "BI /W 1 /H 1 /BPC 8 /CS /G ID x EI"
ENCRYPTION = f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'1' * 64}>/U<{'2' * 64}>>>"


def lines(*texts):
    return "BT /F 10 Tf 50 700 Td 12 TL " + " ".join(f"({text}) Tj T*" for text in texts) + " ET"


def pdf(*contents, trailer=""):
    kids = " ".join(f"{4 + 2 * number} 0 R" for number in range(len(contents)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}/MediaBox[0 0 600 800]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Courier>>",
    ]
    for content in contents:
        page = f"/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects) + 2} 0 R"
        objects.append(f"<</Type/Page/Parent 2 0 R{page}>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{x}\nendobj\n" for number, x in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def read(name, content):
    Path(name).write_bytes(content)
    corpus = Corpus(path=name)
    (file,) = find_sources(corpus).files
    (document,) = read_documents(FilePart(file, file.size), corpus, ExtractionKeys())
    return document


def test_a_pdfs_lines_become_paragraphs_without_headers_and_hyphens():
    first = lines(
        "The Book",
        "A heading",
        "A well-known sentence fills the line, and goes on",
        "into the next line, where it meets some hyphen-",
        "ation, and then a compound, which is just as well-",
        "known as before. It continues over the end of the",
        "1",
    )
    second = lines("The Book", "page.", "The end.", "2")
    assert read("a.pdf", pdf(first, second, lines("The Book", "Index", "3"))).text == (
        "A heading\nA well-known sentence fills the line, and goes on into the next line, where it "
        "meets some hyphenation, and then a compound, which is just as well-known as before. It "
        "continues over the end of the page.\nThe end.\nIndex"
    )


def test_chinese_lines_are_joined_without_spaces():
    row = "天地玄黃宇宙洪荒日月盈昃辰宿列張寒來暑往"
    assert join_lines([f"{row}\r\n{row}\r\n秋收。\r\n冬藏"]) == f"{row}{row}秋收。\n冬藏"


def word_file(document):
    document.save(stream := io.BytesIO())
    return stream.getvalue()


def test_a_word_file_keeps_its_order_and_its_accepted_changes():
    document = docx.Document()
    document.core_properties.title = "Report"
    document.add_heading("標題")
    table = document.add_table(2, 2)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Merged"
    table.cell(1, 0).text, table.cell(1, 1).text = "a", "b\nc"
    paragraph = document.add_paragraph("After\t")
    for tag, run in [("del", "<w:delText>old</w:delText>"), ("ins", "<w:t>new</w:t>")]:
        xml = f"<w:{tag} {docx.oxml.ns.nsdecls('w')}><w:r>{run}</w:r></w:{tag}>"
        paragraph._p.append(docx.oxml.parse_xml(xml))
    result = read("a.docx", word_file(document))
    assert (result.text, result.fields) == (
        "標題\nMerged\na | b c\nAfter\tnew",
        {"title": "Report"},
    )


def zip_file(content):
    with zipfile.ZipFile(
        stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as file:
        file.writestr("word/document.xml", content)
    return stream.getvalue()


UNREADABLE = {
    "scan.pdf": (lambda: pdf(IMAGE, IMAGE), "scanned"),
    "blank.pdf": (lambda: pdf(""), "empty"),
    "locked.pdf": (lambda: pdf(lines("x"), trailer=ENCRYPTION), "encrypted"),
    "cut.pdf": (lambda: pdf(lines("x"))[:60], "broken_file"),
    "text.docx": (lambda: b"plain text", "broken_file"),
    "other.docx": (lambda: zip_file("<a/>"), "broken_file"),
    "bomb.docx": (lambda: zip_file(bytes(2**25 + 1)), "too_large"),
    "locked.docx": (lambda: b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16"), "encrypted"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_without_text_is_yielded_with_its_cause(name, tmp_path):
    make, rule = UNREADABLE[name]
    document = read(name, make())
    assert (document.id, document.rule) == (name, rule)
    assert str(tmp_path) not in (document.detail or "")


def test_the_running_header_of_a_chapter_of_two_pages_is_dropped():
    chapters = ["Start"] * 3 + ["End"] * 2
    pages = [
        f"{name} {n + 1}\nFirst {'a' * n}.\nLast {'b' * n}." for n, name in enumerate(chapters)
    ]
    assert [line.split()[0] for line in join_lines(pages).splitlines()] == ["First", "Last"] * 5
