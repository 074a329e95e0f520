"""Finding the images that a Dockerfile names. buildah interprets everything else."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from evalfleet.images.records import get_host_platform

_DIRECTIVE = re.compile(r"#\s*(syntax|escape|check)\s*=\s*(.+?)\s*", re.IGNORECASE)
_WORD = re.compile(r"""(?:\\.|"(?:\\.|[^"\\])*+"|'[^']*+'|\S)++""")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]*)")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:(:?)([-+])([^{}]*))?\})")
_MAX_NESTING = 8


@dataclass(frozen=True)
class _Instruction:
    keyword: str
    flags: list[tuple[str, str]]
    words: list[str]
    lines: range
    """Indexes into the file's lines."""


class Dockerfile:
    """Raises `ValueError`, with a line number, for a file whose images cannot be determined."""

    def __init__(self, data: bytes) -> None:
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
        self._lines = re.split(r"\r\n|\n" if "\n" in text else "\r", text)
        instructions = list(_iter_instructions(self._lines))
        self._stages = [instruction for instruction in instructions if instruction.keyword == "FROM"]
        if not self._stages:
            raise ValueError("it has no FROM instruction")
        images = list(_iter_images(instructions))
        self._base_names = {item.lines: name for item, name in images if item.keyword == "FROM"}
        self.image_names = list(dict.fromkeys(name for _, name in images))
        """The external images, with variables expanded."""
        self.copied_names = {name for item, name in images if item.keyword != "FROM"}
        """Those of `COPY --from` and `RUN --mount`."""

    def rewrite_stages(self, locations: Mapping[str, str], arguments: Iterable[str]) -> bytes:
        """Return the file with each external FROM replaced by its entry in `locations`.

        Each stage also declares `arguments` with ARG, so RUN sees them and the image does not keep them.
        """
        lines, declaration = self._lines.copy(), f"ARG {' '.join(arguments)}"
        for stage in reversed(self._stages):
            base = locations[self._base_names[stage.lines]] if stage.lines in self._base_names else stage.words[0]
            lines[stage.lines.start : stage.lines.stop] = " ".join(["FROM", base, *stage.words[1:]]), declaration
        return "\n".join(lines).encode(errors="surrogateescape")


def _iter_instructions(lines: list[str]) -> Iterator[_Instruction]:
    escape = "\\"
    for line in lines:
        if not (directive := _DIRECTIVE.fullmatch(line.strip())):
            break
        escape = directive[2] if directive[1].lower() == "escape" else escape
    parts: list[str] = []
    first_line, heredoc_end = 0, -1
    for index, line in enumerate(lines):
        if index <= heredoc_end or not line.strip() or line.lstrip().startswith("#"):
            continue
        first_line = first_line if parts else index
        parts.append(line.rstrip().removesuffix(escape))
        if line.rstrip().endswith(escape):
            continue
        keyword, *words = _WORD.findall("".join(parts))
        parts, flags = [], []
        while words and words[0].startswith("--"):
            name, _, value = words.pop(0).partition("=")
            flags.append((name, value))
        heredoc_end = index
        if keyword.upper() in ("RUN", "COPY", "ADD", "ONBUILD"):
            heredoc_end = _find_heredoc_end(words, lines, index)
        yield _Instruction(keyword.upper(), flags, words, range(first_line, heredoc_end + 1))


def _find_heredoc_end(words: list[str], lines: list[str], index: int) -> int:
    """Return the index of the last line of the heredocs that `words` open. `<<` with no terminator is an operator."""
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if (heredoc := _HEREDOC.fullmatch(word)) and (terminator := _remove_quotes(heredoc[2] or next_word)):
            indent = "\t" if heredoc[1] else ""
            ends = (end for end in range(index + 1, len(lines)) if lines[end].lstrip(indent) == terminator)
            index = next(ends, index)
    return index


def _iter_images(instructions: list[_Instruction]) -> Iterator[tuple[_Instruction, str]]:
    host_platform = get_host_platform()
    values = {"PLATFORM": host_platform, "OS": "linux", "ARCH": host_platform.partition("/")[2]}
    variables = {prefix + name: value for prefix in ("BUILD", "TARGET") for name, value in values.items()}
    stages: set[str] = set()
    for instruction in instructions:
        flags = [(name, _expand_word(value, variables)) for name, value in instruction.flags]
        location, words = f"line {instruction.lines.start + 1}", instruction.words
        if instruction.keyword == "ARG" and not stages:
            for name, has_value, value in (word.partition("=") for word in words):
                variables |= {name: _expand_word(value, variables)} if has_value else {}
        elif instruction.keyword == "FROM":
            if not words or not (image := _expand_word(words[0], variables)):
                raise ValueError(f"{location}: FROM names no image")
            platform = dict(flags).get("--platform") or host_platform
            if not {"linux", values["ARCH"], "x86_64" if values["ARCH"] == "amd64" else "v8"} >= {*platform.split("/")}:
                raise ValueError(f"{location}: it needs {platform}, and this machine is {host_platform}")
            if image.lower() not in stages | {"scratch"}:
                yield instruction, image
            stages |= {"scratch", *(word.lower() for word in words[2:3])}
        for name, value in flags:
            options = value.split(",") if name == "--mount" else [f"from={value}"] if name == "--from" else []
            sources = (option.removeprefix("from=") for option in options if option.startswith("from="))
            for source in sources:
                if source.lower() not in stages and not source.isdecimal():
                    yield instruction, source


def _remove_quotes(word: str) -> str:
    return word.replace('"', "").replace("'", "").replace("\\", "")


def _expand_word(word: str, variables: dict[str, str]) -> str:
    def substitute(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[2])
        is_set = bool(value) if match[3] else value is not None
        if match[4] == "+":
            return match[5] if is_set else ""
        return match[5] if match[4] and not is_set else value or ""

    for _ in range(_MAX_NESTING):
        word = _VARIABLE.sub(substitute, word)
    return _remove_quotes(word)
