"""Reads the HTML pages that Pretrainer writes, as a browser would parse them."""

from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

VOID_TAGS = ("meta", "img", "input")


class _TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.builder.start("document", {})

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in VOID_TAGS:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        self.builder.end(tag)

    def handle_data(self, data):
        self.builder.data(data)


def parse_html(html):
    parser = _TreeParser()
    parser.feed(html)
    return parser.builder.end("document")


def read_page(path):
    return parse_html(Path(path).read_text(encoding="utf-8"))


def text_of(element):
    return "".join(element.itertext())


def figure(page, title):
    """Return the first chart with this title."""
    return next(x for x in page.iter("figure") if text_of(x.find("figcaption")) == title)


def table_rows(page):
    return [[text_of(cell) for cell in row] for row in page.iter("tr")]


def tooltips(element):
    return [text_of(title) for title in element.iter("title")]


def assert_self_contained(page):
    assert not {"script", "link", "iframe", "b", "i"} & {element.tag for element in page.iter()}
    for element in page.iter():
        assert not [name for name in element.attrib if name.startswith("on") or name == "href"]
        assert element.get("src", "data:").startswith("data:")
    assert not any("url(" in x.text or "@import" in x.text for x in page.iter("style"))
