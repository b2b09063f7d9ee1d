"""Keeping a spreadsheet from running the text in our tables as a formula.

A cell that would start one gets an apostrophe in front, as OWASP advises.
"""

import re

# A spreadsheet may drop quotes and blanks before it looks at the first character.
_FORMULA = re.compile(r"""['"\s]*[-+=@]""")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_HARMLESS = re.compile(rf"[-+]|{_NUMBER}([ |]{_NUMBER})*")  # a sign, a number or a vector


def guarded(cell: str) -> str:
    is_formula = _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
