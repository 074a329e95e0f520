"""--match number and --match math: extraction of a final value from text, and comparison of two values."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

lazy from evalfleet.rows.matching.symbolic import are_equivalent

type Value = Fraction | str
"""A rational number, or the LaTeX of any other expression."""

_MAX_SEARCH_LENGTH, _MAX_EXPRESSION_LENGTH = 10_000, 1000
# Covers binary floating-point error, as in 0.30000000000000004.
_TOLERANCE = Fraction(1, 10**14)

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_ARGUMENT = rf"\s*(?:{_GROUP}|\d)"
_EXPONENT = rf"\^(?:{_GROUP}|\(-?\d+\)|-?\d+)"
_SYMBOL = rf"\\frac{_ARGUMENT}{_ARGUMENT}|\\sqrt(?:\[\d+\])?{_ARGUMENT}|\\pi(?![a-z])"
_FACTOR = rf"(?:{_DECIMAL}|{_SYMBOL})(?:{_EXPONENT})?"
_CONTINUATION = rf" ?(?:{_SYMBOL})(?:{_EXPONENT})?| ?/ ?{_FACTOR}| ?(?:\\times|\\cdot|[x*]) ?10{_EXPONENT}"
# The first two alternatives consume digits that are not values: an exponent or subscript, as in cm^2, and a date.
# A hyphen after a word character, as in 3-4, is not a minus sign.
_TERM = re.compile(
    rf"[\^_](?<=[^\W_][\^_]|[}})][\^_])(?:{_GROUP}|-?\d+)|\d+/\d+/(?=\d)"
    rf"|(?P<term>(?:(?<![\w)}}])-)?(?<![\d.])(?:\d+ (?=\d+/\d))?{_FACTOR}(?:{_CONTINUATION})*)"
)
_RATIONAL = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+)(?: | ?(?=\\frac)))?"
    rf"(?:(?P<a>{_DECIMAL}) ?/ ?(?P<b>{_DECIMAL})"
    rf"|\\frac ?(?P<c>\{{ ?-?{_DECIMAL} ?\}}|\d) ?(?P<d>\{{ ?{_DECIMAL} ?\}}|\d))"
    rf"|(?P<decimal>[-+]? ?{_DECIMAL})(?: ?(?:\\times|\\cdot|[x*]) ?10\^[{{(]?(?P<power>-?\d{{1,3}})[)}}]?)?"
)
# A value between an optional label and an optional unit. A single letter, as in 2x, is a variable.
_QUANTITY = re.compile(
    r"(?:[^=:,;<>!\d]*:|[^=,;<>!]*=)? ?(?P<value>.*?)"
    r"(?:(?: (?=[^\W\d]{2})| ?\\unit )(?:[^\W\d]|[ /.]|\\unit|\^\{?-?\d\}?)*)?\.?"
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+(?=([^\s$]+)))")
_BRACE = re.compile(r"\\.|[{}]")
_MARKED_LINE = re.compile(r"^[ \t]*####(?!#)(.*)| ####(?!#)(.*)", re.MULTILINE)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm)|mbox)\s*\{([^{}]*)\}")
_SUPERSCRIPTS = str.maketrans("\u2070\xb9\xb2\xb3\u2074\u2075\u2076\u2077\u2078\u2079\u207b", "0123456789-")
_NOTATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}|,\\!\s*|(?<=\d)(?:\\[, ]|[\u2009\u202f\xa0])(?=\d{3}(?!\d))", ","),
        (r"\^\s*(?:\\circ|\{\\circ\})|\\?[$%]|[\xa3\xa5\xb0\u20ac\u20b9]|\\!|\*\*(?!\d)|(?<!\d)\*\*", ""),
        (r"\\(?:left|right|displaystyle)(?![a-z])|(?<!\\)\\[()\[\]]", ""),
        (r"(?<!\\)\\[,;: ]|[~\xa0]", " "),
        (r"\\[dt]frac", r"\\frac"),
        ("[\u2013\u2212]", "-"),
        ("\xd7", r"\\times "),
        ("\u03c0", r"\\pi "),
        (r"\u221a\(?(\d+)\)?", r"\\sqrt{\1}"),
    )
]
_SUPERSCRIPT = re.compile("[\u2070\xb9\xb2\xb3\u2074-\u2079\u207b]+")
_VULGAR_FRACTION = re.compile(" ?([\xbc-\xbe\u2150-\u215e])")


def _normalize_notation(text: str) -> str:
    """Remove currency signs and spacing commands, and write Unicode mathematics as LaTeX."""
    for pattern, replacement in _NOTATION:
        text = pattern.sub(replacement, text)
    if text.isascii():
        return text
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    return _VULGAR_FRACTION.sub(lambda match: " " + unicodedata.normalize("NFKC", match[1]), text).replace(
        "\u2044", "/"
    )


def _parse_decimal(text: str) -> Fraction:
    return Fraction(Decimal(re.sub("[{}, ]", "", text)))


def _parse_rational(text: str) -> Fraction | None:
    if not (match := _RATIONAL.fullmatch(text)):
        return None
    if match["decimal"]:
        return _parse_decimal(match["decimal"]) * Fraction(10) ** int(match["power"] or 0)
    if not (denominator := _parse_decimal(match["b"] or match["d"])):
        return None
    value = _parse_decimal(match["whole"] or "0") + _parse_decimal(match["a"] or match["c"]) / denominator
    return -value if match["sign"] == "-" else value


def _parse_expression(source: str) -> Value:
    """Parse all of `source`, such as the content of a box."""
    if len(source) > _MAX_EXPRESSION_LENGTH:
        return ""
    text = _TEXT_COMMAND.sub(
        lambda match: match[1] if re.search(r"\d", match[1]) else rf"\unit {match[1]}", _normalize_notation(source)
    )
    quantity = _QUANTITY.fullmatch(" ".join(text.split()))
    rational = _parse_rational(quantity["value"].strip(" /")) if quantity else None
    return source.strip() if rational is None else rational


def _find_box(text: str) -> str | None:
    """Return the content of the last closed, non-empty box."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        if box[1]:
            return box[1].rstrip(".")
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                if content := text[box.end() : brace.start()].strip():
                    return content
                break
        end = box.start()
    return None


def _find_marked_value(text: str) -> Value | None:
    """Return the value of the last box, or else of the last `####` line that is not a Markdown heading."""
    if (box := _find_box(text)) is not None:
        return _parse_expression(box)
    for line in reversed(list(_MARKED_LINE.finditer(text))):
        content = (line[1] or line[2] or "").strip()
        if line.end() == len(text) or _RATIONAL.fullmatch(_normalize_notation(content[:_MAX_EXPRESSION_LENGTH])):
            value = _parse_expression(content)
            if isinstance(value, Fraction):
                return value
    return None


def _find_terms(text: str) -> list[str]:
    return [term for term in _TERM.findall(_normalize_notation(text[-_MAX_SEARCH_LENGTH:])) if term]


def extract_value(text: str) -> Value | None:
    """Return the value of the last box, else of a `####` line, else the final number of `text`."""
    if (value := _find_marked_value(text)) is not None:
        return value
    terms = _find_terms(text)
    return _parse_expression(terms[-1]) if terms else None


def extract_expected_number(expected: str) -> Value | None:
    """Like `extract_value`, but return None if the last line has several numbers and none is marked."""
    is_unambiguous = _find_marked_value(expected) is not None or len(_find_terms(expected.rpartition("\n")[2])) == 1
    return extract_value(expected) if is_unambiguous else None


def extract_expression(text: str) -> Value | None:
    """Like `extract_value`, but one line without words is a whole expression, as in `x + 1`."""
    has_words = re.search(r"(?<![\\A-Za-z{])[A-Za-z]{2,}\W+[A-Za-z]{2}|\n", _TEXT_COMMAND.sub("", text))
    if has_words or _find_marked_value(text) is not None:
        return extract_value(text)
    return _parse_expression(text)


def extract_expected_expression(expected: str) -> Value | None:
    """Return the marked value of `expected`, else the number on the last of several lines, else all of it."""
    if "\n" in expected or _find_marked_value(expected) is not None:
        return extract_expected_number(expected)
    return _parse_expression(expected) if len(expected) <= _MAX_EXPRESSION_LENGTH else None


def format_value(value: Value | None) -> str:
    if not isinstance(value, Fraction):
        return value[:100] if value else "no number"
    decimal = Decimal(value.numerator) / value.denominator
    return (f"{decimal:f}" if decimal == value else str(value))[:100]


def are_equal(target: Value | None, actual: Value | None) -> bool:
    if target in (None, "") or actual in (None, ""):
        return False
    if isinstance(target, Fraction) and isinstance(actual, Fraction):
        tolerance = min(abs(target), Fraction(10**6)) * _TOLERANCE if actual.denominator > 1 else 0
        return abs(target - actual) <= tolerance
    return target == actual or are_equivalent(str(target), str(actual))
