"""Word expansion, and the predicted output of simple commands for command substitution."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from evalfleet.graders.shell.commands import UNKNOWN, SimpleCommand, build_find_glob, get_files_read, split_options
from evalfleet.graders.shell.parser import decode_escapes
from evalfleet.graders.shell.syntax import Node, Substitution, Text, Variable, Word

Variables = ChainMap[str, list[str]]
"""Each value is a list, to represent arrays. `@` holds $0 and the positional parameters."""

_BRACES = re.compile(r"\{(?:(\d{1,2})\.\.(\d{1,2})|([^{},]*,[^{}]*))\}")
_DEFAULT = re.compile(r":?[-=]")
_TRIM = re.compile(r"(##?|%%?)(.{0,100})")
_MAX_TRIM_LENGTH = 256
# Bounds memory when a script doubles a variable repeatedly.
_MAX_VALUE_LENGTH = 1 << 16


@dataclass
class Expander:
    variables: Variables
    capture_output: Callable[[Node], str]
    charge_budget: Callable[[int], bool]
    """Charges a character count to the work budget, and returns False if it does not fit."""

    def expand_text(self, word: Word) -> str:
        """Expand `word` without field splitting, as in an assignment."""
        return "".join(" ".join(self._expand_part(part)) for part in self._expand_tilde(word))

    def expand_fields(self, words: list[Word]) -> list[str]:
        return [field for word in words for variant in _expand_braces(word) for field in self._split_fields(variant)]

    def _split_fields(self, word: Word) -> list[str]:
        fields: list[list[str]] = [[]]
        for part in self._expand_tilde(word):
            values = self._expand_part(part)
            is_split = not (part.quoted or isinstance(part, Text))
            for index, value in enumerate(re.split(r"\s+", " ".join(values)) if is_split else values):
                if index:
                    fields.append([])
                if value or part.quoted:
                    fields[-1].append(value)
        return ["".join(pieces) for pieces in fields if pieces]

    def _expand_tilde(self, word: Word) -> Word:
        match word:
            case [Text(text, False), *rest] if text == "~" or text.startswith("~/"):
                return [Variable("HOME", True), Text(text[1:]), *rest]
        return word

    def _expand_part(self, part: Text | Variable | Substitution) -> list[str]:
        if isinstance(part, Text):
            return [part.text]
        values = (
            self._expand_variable(part) if isinstance(part, Variable) else [self.capture_output(part.body).rstrip("\n")]
        )
        size = sum(map(len, values)) + len(values)
        return values if size <= _MAX_VALUE_LENGTH and self.charge_budget(size) else [UNKNOWN]

    def _expand_variable(self, part: Variable) -> list[str]:
        values, operation = self.variables.get(part.name), self.expand_text(part.operation)
        if part.name.isdigit() or part.name in ("@", "*"):
            arguments = self.variables["@"]
            values = arguments[int(part.name) :][:1] if part.name.isdigit() else arguments[1:]
        if default := _DEFAULT.match(operation):
            return values if values and values[0] else [operation[default.end() :]]
        if values and (trim := _TRIM.fullmatch(operation)):
            return [_trim_affix(values[0], trim[1], trim[2])]
        if values is None or operation not in ("", "[@]", "[*]"):
            return [UNKNOWN]
        if part.name == "*" or operation == "[*]":
            return [" ".join(values)]
        return values if part.name == "@" or operation else values[:1]


def _trim_affix(value: str, operator: str, pattern: str) -> str:
    """Apply `operator` (`#`, `##`, `%` or `%%`). A doubled operator removes the longest match of `pattern`."""
    if len(value) > _MAX_TRIM_LENGTH:
        return UNKNOWN
    halves = [(value[:index], value[index:]) for index in range(len(value) + 1)]
    candidates = halves if operator[0] == "#" else [(end, start) for start, end in reversed(halves)]
    remainders = [kept for removed, kept in candidates if fnmatchcase(removed, pattern)] or [value]
    return remainders[-1 if operator[1:] else 0]


def _expand_braces(word: Word) -> Iterator[Word]:
    """Expand the first brace expression in `word`."""
    for index, part in enumerate(word):
        if isinstance(part, Text) and not part.quoted and (braces := _BRACES.search(part.text)):
            choices = braces[3].split(",") if braces[3] else map(str, range(int(braces[1]), int(braces[2]) + 1))
            for choice in list(choices)[:100]:
                text = part.text[: braces.start()] + choice + part.text[braces.end() :]
                yield [*word[:index], Text(text), *word[index + 1 :]]
            return
    yield word


# In a substitution these usually trim a name or path, so their input approximates their output.
_FILTERS = "cat sort uniq cut awk sed tr xargs".split()


def predict_output(command: SimpleCommand, stdin: str | None, root: str) -> str:
    """Return the predicted stdout of `command`, or UNKNOWN. `root` is the shell's initial working directory."""
    arguments = command.words[1:]
    operands = split_options(arguments)[1]
    match command.program, operands:
        case "pwd", _:
            return f"{command.cwd}\n"
        case "echo", _:
            text = " ".join(operands)
            return f"{decode_escapes(text) if arguments[:1] == ['-e'] else text}\n"
        case "printf", [template, *values]:
            return _format_printf(template, values)
        case "head" | "tail", _ if stdin and re.fullmatch(r"-n?1", "".join(arguments)):
            return stdin.splitlines(keepends=True)[0 if command.program == "head" else -1]
        case "grep", [pattern] if stdin is not None and "-v" in arguments:
            return "".join(line for line in stdin.splitlines(keepends=True) if pattern not in line)
        case name, _ if name in _FILTERS and stdin is not None and not get_files_read(command):
            return stdin
        case "seq", [*first, last] if len(first) < 2 and re.fullmatch(r"(\d\d? )?\d\d?", " ".join(operands)):
            return "".join(f"{number}\n" for number in range(int(first[0]) if first else 1, int(last) + 1))
        case "which" | "command" | "type", [name]:
            # The bare name resolves to the same program.
            return f"{name}\n"
        case "realpath" | "readlink", [path]:
            return f"{command.resolve_path(path)}\n"
        case "dirname", [path]:
            return f"{posixpath.dirname(path) or '.'}\n"
        case "basename", [path, *suffix]:
            return f"{posixpath.basename(path.rstrip('/')).removesuffix(''.join(suffix))}\n"
        case "git", ["ls-files", *globs] if globs:
            return "\n".join(globs)
        case "git", ["rev-parse", "--show-toplevel"]:
            return f"{root}\n"
        case "mktemp", _:
            return f"/tmp/tmp.{UNKNOWN}\n"
        case "find", _:
            return f"{build_find_glob(arguments)}\n"
        case "ls", _:
            # A single operand without a glob is assumed to be a directory.
            return "\n".join(operands) if operands[1:] or "*" in "".join(operands) else "*"
        case "true" | "false" | ":" | "test" | "[", _:
            return ""
    return UNKNOWN


def _format_printf(template: str, values: list[str]) -> str:
    slot_count = max(template.count("%s"), 1)
    if len(template) * len(values) > 1 << 20:
        return UNKNOWN
    repeat_count, rest = -(-len(values) // slot_count) or 1, iter(values)
    return re.sub("%s", lambda _: next(rest, ""), decode_escapes(template) * repeat_count)
