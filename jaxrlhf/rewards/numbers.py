"""Reading the final number of an answer, exactly."""

import re
from fractions import Fraction

_LONGEST = 200
"""Characters of an answer."""

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d{1,3})?"
_NOT_THE_END = r"[\d/^]|[.,]\d|[eE][-+]?\d|\s*(?:[-+*=/]\s*\d|\\?[{(]\d|\\[a-z])"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)\s*(?:(?P<whole>\d+)\s+(?=\d+\s*/))?(?P<numerator>{_DECIMAL})"
    rf"(?:\s*/\s*(?P<denominator>[-+]?{_DECIMAL}))?(?!{_NOT_THE_END})"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\{,\}", ","),
        ("\N{MINUS SIGN}", "-"),
        (r"0,(?<![\d.,]0,)(?=\d)", "0."),  # No group of thousands is a lone zero, so this is a decimal comma.
        (r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*\d[^{}]*)\}", r"\1"),
        (r"\\[dt]?frac\s*(?:\{([^{}]*)\}|(\d))\s*(?:\{([^{}]*)\}|(\d))", r" \1\2/\3\4"),
        (r"\\(?:text|mathrm|mbox)\{[^{}]*\}", ""),  # A unit.
        (r"\\?[$%€£¥₹]|\\[,!; ()\[\]]|\^\{?\\circ\}?|°|\*\*", ""),
    ]
]
_MARKER = re.compile(r"(?<!#)####(?!#)|\\boxed\{")
_NUMBERED_HEADING = re.compile(r"\**\d+(\.\d+)*[.):]\**\s+\**[^\W\d]")
_TITLE_AFTER_NUMBER = re.compile(r"\d+(\.\d+)*\s+[A-Z][a-z]")


def parse_number(text: str, *, whole: bool) -> Fraction | None:
    """The number that `text` begins with or, if `whole`, is. Currency, percent signs and units in LaTeX are dropped."""
    if whole and len(text) > _LONGEST:
        return None
    text = text[:_LONGEST]
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip()
    match = _NUMBER.fullmatch(text.rstrip(".")) if whole else _NUMBER.match(text)
    if not match:
        return None
    numerator = Fraction(match["numerator"].replace(",", ""))
    denominator = Fraction((match["denominator"] or "1").replace(",", ""))
    if not denominator:
        return None
    size = int(match["whole"] or 0) + numerator / denominator
    return -size if match["sign"] == "-" else size


def final_answer(text: str) -> Fraction | None:
    r"""The number after the last `####` or in the last `\boxed{}`, whichever is later.

    `####` also begins a heading in Markdown, as in "#### Check" or "#### 2. Subtract". Those are passed over.
    """
    for marker in reversed(list(_MARKER.finditer(text))):
        rest = text[marker.end() : marker.end() + 2 * _LONGEST]
        if marker[0] != "####":
            return _boxed_number(rest)
        line, _, later = rest.strip().partition("\n")
        is_heading = _NUMBERED_HEADING.match(line) or (_TITLE_AFTER_NUMBER.match(line) and later.strip())
        if not is_heading and (number := parse_number(line, whole=False)) is not None:
            return number
        if not is_heading and line[:1].isdigit():  # It is an answer, but not one number.
            return None
    return None


def true_answer(value: object) -> Fraction | None:
    """The number in a cell of the data: alone, or marked as a final answer."""
    text = str(value)
    return final_answer(text) if _MARKER.search(text) else parse_number(text, whole=True)


def _boxed_number(rest: str) -> Fraction | None:
    depth = 1
    for end, character in enumerate(rest):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if not depth:
            return parse_number(rest[:end], whole=True)
    return None
