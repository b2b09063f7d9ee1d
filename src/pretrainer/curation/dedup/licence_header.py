"""Takes the licence out of the comment at the top of a source file.

All files of a project start with the same notice, which would make the short ones near duplicates.
"""

import re

MAX_HEADER_LENGTH = 2**13  # characters

_COMMENTS = re.compile(
    r"""(?:\s*+(?:
        /\*.*?\*/ | \(\*.*?\*\) | \{-.*?-\} | <!--.*?--> | \"{3}.*?\"{3} | '{3}.*?'{3}
        | (?:\#(?![ ]*+(?:define|include)) | // | -- | ; | % | <\?) [^\n]*+
    ))++""",
    re.DOTALL | re.VERBOSE,
)
_LEGAL_WORDS = re.compile(
    r"copyright|licen[cs]e|warrant|liability|such damage|in the software|free software", re.I
)


def without_licence_header(text: str) -> str:
    """Drop the lines of the opening comments from the first to the last that has a legal term."""
    comments = _COMMENTS.match(text, 0, MAX_HEADER_LENGTH)
    terms = list(_LEGAL_WORDS.finditer(comments[0])) if comments else []
    if not comments or not terms:
        return text
    start = text.rfind("\n", 0, terms[0].start()) + 1
    line_end = text.find("\n", terms[-1].end(), comments.end())
    return text[:start] + text[comments.end() if line_end < 0 else line_end :]
