"""Adapts a chat template to llama.cpp's own Jinja engine, which knows a part of the language."""

import json
import re
from collections.abc import Mapping
from itertools import pairwise

import jinja2

from pretrainer.core.console import warn

_KNOWN_ESCAPE = re.compile(r"""\\[ntrbfv\\'"]""")
# What Jinja has and llama.cpp lacks.
_MISSING_TAGS = {"autoescape", "block", "extends", "from", "import", "include", "with"}
_MISSING_OPERATORS = {"//", "**"}
_MISSING_FILTERS = {
    *("attr", "batch", "center", "count", "d", "e", "escape", "filesizeformat", "forceescape"),
    *("format", "groupby", "pprint", "random", "round", "striptags", "unique", "urlencode"),
    *("urlize", "wordwrap", "xmlattr"),
}


def _literal(text: str) -> str:
    """Quote a text, with only the escapes that llama.cpp knows."""
    escaped = (json.dumps(c)[1:-1] if c in '\\"\n\r' else c for c in text)
    return f'"{"".join(escaped)}"'


def _tokens(source: str) -> list[tuple[str, str]]:
    """Return the kind and the text of each token, or nothing if `source` is not valid Jinja."""
    try:
        lexed = list(jinja2.Environment().lex(source))
    except jinja2.TemplateSyntaxError:
        return []
    return [(kind, text) for _, kind, text in lexed if kind != "whitespace"]


def _missing_features(tokens: list[tuple[str, str]]) -> list[str]:
    missing = set()
    for (previous_kind, previous), (kind, text) in pairwise([("", ""), *tokens]):
        if kind == "raw_begin":
            missing.add("the tag raw")
        elif previous_kind == "block_begin" and text in _MISSING_TAGS:
            missing.add(f"the tag {text}")
        elif (previous_kind, previous) == ("operator", "|") and text in _MISSING_FILTERS:
            missing.add(f"the filter {text}")
        elif kind == "operator" and text in _MISSING_OPERATORS:
            missing.add(f"the operator {text}")
    return sorted(missing)


def for_llama_cpp(source: str, variables: Mapping[str, str], opening: str) -> str:
    """Return a template that writes `opening`, and then what `source` writes in `transformers`.

    `variables` are those that `transformers` would define and llama.cpp would not. Most templates
    are returned unchanged. Warn about what llama.cpp lacks.
    """
    tokens = _tokens(source)
    if missing := _missing_features(tokens):
        warn(
            f"the chat template uses {' and '.join(missing)}, which llama.cpp lacks. Rewrite that "
            "part of the model's chat_template.jinja, and export again."
        )
    # An escape such as \u2581 would keep llama.cpp's server from starting.
    for kind, text in tokens:
        if kind == "string" and "\\" in _KNOWN_ESCAPE.sub("", text):
            value = jinja2.Environment().compile_expression(text)()
            source = source.replace(text, _literal(str(value)))
    names = {text for kind, text in tokens if kind == "name"}
    used = {name: value for name, value in variables.items() if name in names}
    if not used and not opening:
        return source
    definitions = "".join(f"{{% set {name} = {_literal(x)} %}}" for name, x in used.items())
    # Jinja strips the indentation of a tag only at the start of a line.
    source = re.sub(r"^[ \t]+(?=\{[%#])", "", source)
    return f"{definitions}{{{{ {_literal(opening)} }}}}{source}"
