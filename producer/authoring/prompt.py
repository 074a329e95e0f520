"""Drafting a prompt from a commit message, without the parts that give the fix away."""

import re
from collections.abc import Iterable

from evalfleet.text import sanitize_text

_INSTRUCTION = "Make this change in the repository, and keep its existing tests passing."
_CODE_BLOCK = re.compile(r"(?ms)^ *(?:```|~~~).*?(?:^ *(?:```|~~~) *$|\Z)|^diff --git .*")
_TRAILER = re.compile(r"(?im)^[ \t]*(?:[a-z-]+-by|change-id):.*$|^\(cherry picked from .*$|^-{3,}$")
# An agent with network access could follow one of these to the fix.
_REFERENCE = r"(?:https?://[^\s)]+|(?:\b[\w.-]{1,40}/[\w.-]{1,100})?#\d+\b|\bgh-\d+\b|\b(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{7,64}\b)"
_REFERENCES = (
    rf"(?:\b(?:fix(?:e[sd])?|close[sd]?|resolve[sd]?|refs?|see|issue|pr):? +){{0,3}}{_REFERENCE}(?:,? {_REFERENCE})*"
)
_REFERENCE_PHRASE = re.compile(rf"(?i) ?(?:\({_REFERENCES}\)|{_REFERENCES})")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\be\.g\.)(?<!\bi\.e\.)\s+|\n(?=\s*[-*] )")
_CODE_SPAN = re.compile(r"`+([^`]+)`+")
_PLAIN_NAME = re.compile(r"[\w.$-]+(?:\(\))?")
_PUNCTUATION = re.compile(r"[=(\[<>+%]")
_MIN_QUOTED_LINE_LENGTH = 8


def draft_prompt(message: str, patch: str, new_test_names: Iterable[str]) -> str | None:
    """Return the prompt, or None if nothing remains of `message`.

    Remove trailers, references, code blocks, and each sentence that quotes code added by `patch` or names a new test.
    """
    lines = patch.split("\n")
    added = [_remove_whitespace(line[1:]) for line in lines if line.startswith("+") and not line.startswith("+++ ")]
    added_code = "\n".join(added)
    existing_code = "\n".join(_remove_whitespace(line[1:]) for line in lines if line.startswith(("-", " ")))
    statements = {line.removeprefix("return").rstrip(";:,{") for line in added}
    answers = {line for line in statements if len(line) >= _MIN_QUOTED_LINE_LENGTH and _PUNCTUATION.search(line)}
    answers = {line for line in answers if line not in existing_code}
    test_names = set(new_test_names)

    def is_leak(sentence: str) -> bool:
        # A name alone is usually the interface that the tests call, which the agent must be told.
        spans = (_remove_whitespace(span) for span in _CODE_SPAN.findall(sentence) if not _PLAIN_NAME.fullmatch(span))
        text = _remove_whitespace(sentence)
        return (
            any(span in added_code and span not in existing_code for span in spans)
            or any(answer in text for answer in answers)
            or not test_names.isdisjoint(re.findall(r"\w+", sentence))
        )

    text = _REFERENCE_PHRASE.sub("", _TRAILER.sub("", _CODE_BLOCK.sub("", sanitize_text(message))))
    paragraphs = []
    for paragraph in re.split(r"\n\s*\n", text):
        sentences = [sentence for sentence in _SENTENCE_END.split(paragraph) if re.search(r"\w", sentence)]
        if kept := "\n".join(sentence.rstrip() for sentence in sentences if not is_leak(sentence)).strip():
            paragraphs.append(kept)
    return "\n\n".join([*dict.fromkeys(paragraphs), _INSTRUCTION]) + "\n" if paragraphs else None


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
