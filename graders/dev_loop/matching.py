"""Matching of commands and paths against a preset's patterns."""

import posixpath
from dataclasses import dataclass, field
from functools import cache

from wcmatch import fnmatch, glob

from evalfleet.graders.base import GradingContext
from evalfleet.graders.dev_loop.preset import APP, END, DevLoopPreset, ProgramOptions
from evalfleet.graders.files.regexes import find_first_group
from evalfleet.graders.shell import UNKNOWN, SimpleCommand
from evalfleet.graders.shell.commands import resolve_path

_DEFAULT_OPTIONS = ProgramOptions()
_MAX_NAME_FILE_BYTES = 1 << 20


@cache
def _compile_glob(pattern: str) -> fnmatch.WcMatcher[str]:
    return fnmatch.compile(pattern, flags=fnmatch.EXTMATCH | fnmatch.DOTMATCH | fnmatch.CASE)


def is_word_match(word: str, pattern: str) -> bool:
    return _compile_glob(pattern).match(word)


def _is_program_match(name: str, word: str) -> bool:
    """Return whether `word` is `name` or a prefix glob of it, such as `gofas*`. A lone `*` does not match."""
    return word == name or (len(word) > 1 and word.endswith("*") and name.startswith(word[:-1]))


def _normalize_option(option: str | None) -> str:
    return f"-{option.lstrip('-')}" if option else ""


@dataclass
class CommandMatch:
    cwd: str
    output: str | None = None
    """The value of the program's output option."""
    operands: list[str] = field(default_factory=list)
    """The operands after those that the pattern matched."""
    forwarded: list[str] = field(default_factory=list)
    """The arguments that are forwarded to another program."""


class PresetMatcher:
    def __init__(self, preset: DevLoopPreset, context: GradingContext) -> None:
        self.preset, self.workspace = preset, context.evidence.workspace_path
        self.app_names: list[str] = []
        if source := preset.app_name:
            for entry in (context.after.get(source.file), context.before.get(source.file)):
                if entry and entry.kind == "file":
                    with entry.open() as file:
                        text = file.read(_MAX_NAME_FILE_BYTES).decode("utf-8-sig", errors="replace")
                    if name := find_first_group(source.regex, text):
                        self.app_names.append(name)

    def get_relative_path(self, path: str) -> str | None:
        """Return `path` relative to the workspace, or None if it is outside."""
        if path == self.workspace:
            return "."
        return path[len(self.workspace) + 1 :] if path.startswith(f"{self.workspace}/") else None

    def is_path_match(self, path: str, globs: list[str]) -> bool:
        relative_path = self.get_relative_path(path)
        if relative_path is None or not globs:
            return False
        # `directory/**` also matches the directory itself, which may be the operand of a search.
        is_named = relative_path in globs or f"{relative_path}/**" in globs
        return is_named or glob.globmatch(relative_path, globs, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE)

    def predict_output(self, command: SimpleCommand) -> str | None:
        source = self.preset.app_name
        return self.app_names[0] if source and self.app_names and self.find_match(command, source.printed_by) else None

    def resolve_alias(self, command: SimpleCommand) -> SimpleCommand:
        """Return the command that `command` delegates to, such as `vite build` for `npx vite build`."""
        for program, options in self.preset.programs.items():
            if result := self.find_match(command, options.also, is_alias=True):
                return SimpleCommand([program, *result.forwarded], result.cwd)
        return command

    def find_match(self, command: SimpleCommand, patterns: list[str], *, is_alias: bool = False) -> CommandMatch | None:
        for name, *words in map(str.split, patterns):
            is_named = _is_program_match(name, command.program)
            if is_named and (result := self._match_words(command, words, is_alias or APP in words)):
                return result
        return None

    def _match_words(self, command: SimpleCommand, pattern: list[str], is_forwarding: bool) -> CommandMatch | None:
        options = self.preset.programs.get(command.program, _DEFAULT_OPTIONS)
        value_options = [*options.value_options, options.folder_option, options.output_option]
        operands = [word for word in pattern if not word.startswith("-") and word != END]
        required = [_normalize_option(word) for word in pattern if word.startswith("-")]
        result, present, words = CommandMatch(command.cwd), set(), iter(command.words[1:])
        while (operands or not is_forwarding) and (word := next(words, None)) is not None:
            if word == "--" and not operands:
                break
            if word.startswith("-"):
                name, equals, value = _normalize_option(word).partition("=")
                value = next(words, "") if name in map(_normalize_option, value_options) and not equals else value
                present.add(name)
                if name == _normalize_option(options.folder_option):
                    result.cwd = resolve_path(result.cwd, value)
                elif name == _normalize_option(options.output_option):
                    result.output = value
            elif not operands:
                result.operands.append(word)
            elif word == UNKNOWN:  # probably options, as in `go run $FLAGS .`
                continue
            elif not self._is_operand_match(word, operands.pop(0), result.cwd):
                return None
        result.forwarded = list(words)
        matched = [{name for name in present if is_word_match(name, option)} for option in required]
        no_op_options = present.difference(*matched) & set(map(_normalize_option, options.idle_options))
        return None if operands or no_op_options or not all(matched) or (END in pattern and result.operands) else result

    def _is_operand_match(self, word: str, pattern: str, cwd: str) -> bool:
        if pattern != APP:
            return is_word_match(word, pattern)
        word = word.replace("/**/", "/")
        is_named = posixpath.normpath(word.partition("@")[0].removesuffix("/...")) in self.app_names
        return is_named or (bool(word) and self.is_path_match(resolve_path(cwd, word), self.preset.app))
