"""Prevents spreadsheets from running the text in exported tables as formulas."""

import re

# A spreadsheet may drop quotes and blanks before it looks at the first character.
_FORMULA = re.compile(r"""['"\s]*[-+=@]""")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_HARMLESS = re.compile(rf"[-+]|{_NUMBER}([ |]{_NUMBER})*")  # a sign, a number or a vector


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that would start a formula, as OWASP advises."""
    is_formula = _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
