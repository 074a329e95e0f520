"""Separation of a model's reasoning from its final answer."""

import json
import re
from contextlib import suppress

_TAG_NAMES = "think|thinking|thought|reasoning|seed:think"
# XML-style tags, Mistral's [THINK], and the channels of OpenAI's harmony format.
REASONING_TAG = re.compile(
    rf"(?P<open><(?:{_TAG_NAMES})>|\[THINK\]|<\|channel\|>analysis<\|message\|>)"
    rf"|</(?:{_TAG_NAMES})>|\[/THINK\]|<\|channel\|>final<\|message\|>",
    re.IGNORECASE,
)


def extract_answer(output: str) -> str:
    """Return `output` without its reasoning.

    An opening tag may be missing because the chat template supplied it, and a closing tag because of a token limit.
    """
    if not REASONING_TAG.search(output):
        return output
    with suppress(ValueError, RecursionError):
        json.loads(output)
        return output  # the tags are inside strings
    parts: list[str] = []
    answer_start, opening_tag = 0, None
    for tag in REASONING_TAG.finditer(output):
        if tag["open"]:
            opening_tag = opening_tag or tag
            continue
        if opening_tag:
            parts.append(output[answer_start : opening_tag.start()])
        else:
            parts.clear()
        answer_start, opening_tag = tag.end(), None
    remainder = output[answer_start:]
    if opening_tag:
        prefix = output[answer_start : opening_tag.start()]
        # In the middle of a line, an unclosed tag is a mention.
        remainder = remainder if prefix.rpartition("\n")[2].strip() else prefix
    return "".join([*parts, remainder]).strip()
