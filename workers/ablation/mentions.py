"""Removal of references to removed files from text, changing as little else as possible."""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from evalfleet.filesystem.trees import list_ancestors
from evalfleet.suites.ablations import SKILL, is_instruction

_PROSE_FILE = re.compile(r"(?i).*\.(md|mdc|mdx|markdown|rst|adoc|txt)|(.*/)?(readme|contributing)")
_PATH_LIST_FILE = re.compile(r"(.*/)?(\.\w+ignore|\.gitattributes|CODEOWNERS|\.aider\.conf\.yml)")
_AGENT_SETTINGS_FILE = re.compile(r"(.*/)?(opencode|\.(claude|gemini|vscode)/settings(\.local)?)\.json")
_FRONT_MATTER = re.compile(r"---\r?\n(?=[\w-]+:).*?\n---[ \t]*(\r?\n|\Z)", re.DOTALL)
_LIST_MARKER = re.compile(r"\s*(?:(?:[-*+>]|\d+[.)])\s+)*")
_STANDALONE_LINE = re.compile(r"\s*(#|\||@|<|```|~~~|---|===|$)")
_HEADING = re.compile(r"(#{1,6})\s")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(\s+)")
_WORD = re.compile(r"\$?[\w./-]+")
# Matches a name with no surrounding spaces, as in Chinese text or next to `--`.
_INNER_WORD = re.compile(r"(?:[\w./]|-(?=\w)(?<!--))+", re.ASCII)
_MIN_WRAPPED_LINE_LENGTH = 60
_MAX_PATH_LENGTH = 1024
_LINE_COMMENT = re.compile(r"\s*(//[/!]?\s|#+\s|--\s|\*\s)(?!.*\*/)|\s*(/\*((?!\*/).)*\*/|<!--((?!-->).)*-->)\s*$")
# With a quote after it, the delimiter may be inside a string.
_TRAILING_COMMENT = re.compile(r"""(?<=\S)[ \t]+(#|//) [^"'`\r\n]{1,200}(?<!\\)(?<!\*/)(?=\r?$)""")
_STRING = r"""|"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'"""
# A comment has three groups: opening delimiter, text and closing delimiter. A string has none, and is skipped.
_SYNTAX_BY_PATH = {
    r".*\.([cm]?[jt]sx?|go|rs|java|kt|swift|cs|php|[ch](pp)?|cc|s?css)": (
        r"(?<![^\s{])(?:(//(?!go:))([^\r\n]*)()|(/\*+)(.*?)(\*/))|`(?:\\.|[^`\\])*+`" + _STRING
    ),
    r".*\.py": (
        r'(#)([^\r\n]*)()|(?:\A|(?<=\n\n)|(?<=:\n))([ \t]*""")(.*?)(""")' + r"""|\"{3}.*?\"{3}|'{3}.*?'{3}""" + _STRING
    ),
    r".*\.(html?|xml|svg|vue|svelte)": r"(<!--)(.*?)(-->)",
}


class MentionEraser:
    """Erases mentions of the `removed` paths. `original_paths` is the workspace before removal, and `kept` after."""

    def __init__(self, removed: set[str], original_paths: Collection[str], kept: set[str]) -> None:
        self._removed, self._kept = removed, kept
        removed_paths = set(filter(self.is_removed, original_paths))
        skills = [path for path in removed_paths if posixpath.basename(path) == SKILL]
        kept_names = {posixpath.basename(path).lower() for path in kept}
        self._names = {posixpath.basename(path).lower() for path in [*removed, *skills]} - kept_names
        self._skills = {
            posixpath.basename(directory) for directory in map(posixpath.dirname, skills) if directory in removed_paths
        }
        self._directories = {
            posixpath.basename(directory)
            for path in skills
            for directory in list_ancestors(path)
            if directory in removed_paths
        }
        self._directories -= kept_names
        words = {posixpath.basename(path) for path in removed} | self._names | self._skills
        self._prefilter = re.compile("|".join(map(re.escape, words)) or "(?!)", re.IGNORECASE)

    def is_removed(self, path: str) -> bool:
        return not self._removed.isdisjoint([*list_ancestors(path), path])

    def erase_from_file(self, path: str, data: bytes) -> bytes:
        """Return `data` without mentions. In source code, only comments are edited."""
        text, directory = data.decode(errors="surrogateescape"), posixpath.dirname(path)
        if "\0" in text or not self._prefilter.search(text):
            return data
        if _AGENT_SETTINGS_FILE.fullmatch(path):
            text = self._erase_from_settings(text, directory)
        elif _PROSE_FILE.fullmatch(path) or (is_instruction(path) and "." not in posixpath.basename(path)[1:]):
            start = front_matter.end() if (front_matter := _FRONT_MATTER.match(text)) else 0
            fields = (self._erase_from_field(line, directory) for line in text[:start].splitlines(keepends=True))
            text = "".join(fields) + self.erase_from_prose(text[start:], directory)
        elif _PATH_LIST_FILE.fullmatch(path):
            text = "".join(line for line in text.splitlines(keepends=True) if not self._has_mention(line, directory))
        else:
            text = _remove_comment_lines(path, text, lambda comment: self._has_mention(comment, directory))
        return text.encode(errors="surrogateescape")

    def _erase_from_field(self, line: str, directory: str) -> str:
        """Edit a front matter line, keeping its key and quotes: a skill needs its name and description to load."""
        if not self._has_mention(line, directory):
            return line
        value = line.rstrip("\"'\r\n")
        first, *others = _SENTENCE_END.split(value)[::2]
        first = _WORD.sub(lambda word: "" if self._is_mention(word[0], directory, line) else word[0], first)
        kept = [other for other in others if not self._has_mention(other, directory)]
        return " ".join([first, *kept]) + line[len(value) :]

    def erase_from_prose(self, text: str, directory: str = "") -> str:
        """Remove each sentence with a mention, then each heading whose section became empty."""
        kept: list[str] = []
        is_edited = False
        for passage in [*_split_passages(text), None]:
            heading = _HEADING.match(passage or "")
            if is_edited and (heading or passage is None):
                _drop_empty_section(kept, len(heading[1]) if heading else 1)
                is_edited = False
            if passage and self._has_mention(passage, directory):
                passage, is_edited = self._erase_sentences(passage, directory), True
            if passage and (passage.strip() or not is_edited or (kept and kept[-1].strip())):
                kept.append(passage)
        return "".join(kept)

    def _erase_sentences(self, passage: str, directory: str) -> str:
        if _STANDALONE_LINE.match(passage):
            return ""
        body = _LIST_MARKER.sub("", passage, count=1)
        parts = _SENTENCE_END.split(body.rstrip())
        sentences = zip(parts[::2], [*parts[1::2], ""], strict=True)
        others = "".join(sentence + gap for sentence, gap in sentences if not self._has_mention(sentence, directory))
        return others and passage.removesuffix(body) + others.rstrip() + body[len(body.rstrip()) :]

    def _erase_from_settings(self, text: str, directory: str) -> str:
        def is_reference(value: Any) -> bool:
            return isinstance(value, str) and self._has_mention(value, directory)

        def strip_references(value: Any) -> Any:
            if isinstance(value, dict):
                kept = [(key, item) for key, item in value.items() if not is_reference(key) and not is_reference(item)]
                return {key: strip_references(item) for key, item in kept}
            if isinstance(value, list):
                return [strip_references(item) for item in value if not is_reference(item)]
            return value

        try:
            settings = json.loads(text)
        except ValueError:
            return text
        stripped = strip_references(settings)
        return text if stripped == settings else json.dumps(stripped, indent=2) + "\n"

    def _has_mention(self, text: str, directory: str) -> bool:
        words = _WORD.findall(text.replace("\\.", "."))
        return any(self._is_mention(word, directory, text) for word in words)

    def _is_mention(self, word: str, directory: str, sentence: str) -> bool:
        for name in {part.rstrip(".").strip("_") for part in (word, *_INNER_WORD.findall(word))}:
            # A skill may be called `testing`, and a directory `docs`, so a plain word is not a mention.
            if name.strip("/$") in self._skills and (name[0] == "$" or "-" in name or "skill" in sentence.lower()):
                return True
            is_path = ("." in name or "/" in name) and len(name) <= _MAX_PATH_LENGTH
            if is_path and self._is_removed_name(name, directory):
                return True
        return False

    def _is_removed_name(self, word: str, directory: str) -> bool:
        for path in (posixpath.normpath(f"{start}/{word}").lstrip("/") for start in (directory, "")):
            if path in self._kept or self.is_removed(path):
                return path not in self._kept
        name = posixpath.basename(word).lower()
        # A tree diagram shows only a directory's base name.
        return ("." in name and name in self._names) or (word[-1] == "/" and word[:-1] in self._directories)


def has_only_headings(data: bytes) -> bool:
    return all(not line.strip() or line.startswith(b"#") for line in data.splitlines())


def _split_passages(text: str) -> Iterator[str]:
    """Yield the lines of `text`, joining those of a wrapped paragraph or list item."""
    lines: list[str] = []
    in_code_fence = False
    for line in text.splitlines(keepends=True):
        is_start = in_code_fence or _STANDALONE_LINE.match(line) or _LIST_MARKER.sub("", line, count=1) != line.lstrip()
        if lines:
            is_wrapped = len(lines[-1]) >= _MIN_WRAPPED_LINE_LENGTH or line[:1].isspace() or line[:1].islower()
            if is_start or not is_wrapped or _STANDALONE_LINE.match(lines[-1]):
                yield "".join(lines)
                lines = []
        lines.append(line)
        in_code_fence ^= line.lstrip().startswith(("```", "~~~"))
    yield "".join(lines)


def _drop_empty_section(kept: list[str], next_level: int) -> None:
    last = next((index for index in reversed(range(len(kept))) if kept[index].strip()), 0)
    if last and kept[last].rstrip().endswith(":") and not _SENTENCE_END.search(kept[last].rstrip()):
        del kept[last:]  # it introduced the removed text
        _drop_empty_section(kept, next_level)
    elif last and (heading := _HEADING.match(kept[last])) and len(heading[1]) >= next_level:
        del kept[last:]


def _remove_comment_lines(path: str, code: str, should_remove: Callable[[str], bool]) -> str:
    def filter_comment(match: re.Match[str]) -> str:
        if not match.lastindex or not should_remove(match[0]):
            return match[0]
        opening, text, closing = (part for part in match.groups() if part is not None)
        text = "".join(line for line in text.splitlines(keepends=True) if not should_remove(line))
        # An empty docstring stays, since it may be a function's whole body.
        return f"{opening}{text}{closing}" if re.search(r"\w", text) or closing == '"""' else ""

    code = "".join(
        _TRAILING_COMMENT.sub(lambda comment: "" if should_remove(comment[0]) else comment[0], line)
        for line in code.splitlines(keepends=True)
        if not (_LINE_COMMENT.match(line) and should_remove(line))
    )
    syntax = next((syntax for pattern, syntax in _SYNTAX_BY_PATH.items() if re.fullmatch(pattern, path)), None)
    return re.sub(syntax, filter_comment, code, flags=re.DOTALL) if syntax else code
