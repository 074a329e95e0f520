"""The schema of a dev-loop preset."""

import re
from typing import Annotated

import regex
from pydantic import AfterValidator, Field, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.graders.files.regexes import Regex
from evalfleet.graders.shell.parser import Parser
from evalfleet.graders.shell.syntax import ShellSyntaxError
from evalfleet.records.task import OneOrMore, Program, RelativePath

APP, END = "{app}", "{end}"


def _validate_command(text: str) -> str:
    program, *words = text.split() or [""]
    if not re.fullmatch(r"[\w+][\w.+-]*", program):
        raise ValueError(f"'{text}' must start with a program name, without a directory, as in `rails server`")
    for index, word in enumerate(words, 1):
        if word.startswith("{") and (word not in (APP, END) or index < len(words)):
            raise ValueError(f"'{text}': only {APP} or {END} may be in braces, as the last word")
    return " ".join([program, *words])


def _validate_literal(text: str) -> str:
    if not re.fullmatch(r"[\w.+: -]+", text):
        raise ValueError(f"'{text}' must be the command's first words, without globs or braces")
    return text


def _validate_port(text: str) -> str:
    if "{port}" not in text:
        raise ValueError(f"'{text}' must contain {{port}}")
    return text


def _validate_script(text: str) -> str:
    try:
        Parser(text).parse_block("")
    except ShellSyntaxError, RecursionError:
        raise ValueError("is not valid shell, and would break every call through the shim") from None
    return text


Command = Annotated[str, AfterValidator(_validate_command)]
"""A program name, followed by globs for its leading operands and required options."""


class ProgramOptions(StrictModel):
    """A program's command-line syntax. Options with one dash and with two are equivalent."""

    value_options: OneOrMore[str] = Field(default_factory=list)
    """Options whose value is the next word."""
    idle_options: OneOrMore[str] = Field(default_factory=lambda: ["-h", "--help", "--version"])
    """Options with which the program only prints information."""
    folder_option: str | None = None
    output_option: str | None = None
    also: OneOrMore[Command] = Field(default_factory=list)
    """Commands that run this program, such as `npx vite`."""


class AppName(StrictModel):
    file: RelativePath
    regex: Regex
    printed_by: OneOrMore[Command] = Field(default_factory=list)
    """Commands that print the name, used to resolve `go run $(go list -m)`."""

    @model_validator(mode="after")
    def _validate_regex(self) -> AppName:
        if regex.compile(self.regex).groups != 1:
            raise ValueError("`regex` must have exactly one group, which captures the name")
        return self


class AddressOption(StrictModel):
    """An option that a shim adds, with the value of PORT, to a command that lacks it."""

    command: Annotated[Command, AfterValidator(_validate_literal)]
    option: str
    unless: OneOrMore[str] = Field(default_factory=list)


class ServeCommands(StrictModel):
    build: str | None = None
    start: str


class DevLoopPreset(StrictModel):
    launch: Annotated[OneOrMore[Command], Field(min_length=1)]
    """Commands that start the dev loop."""
    bypass: OneOrMore[Command] = Field(default_factory=list)
    """Commands that run the app without the dev loop."""
    app: OneOrMore[str] = Field(default_factory=lambda: ["."])
    """Workspace-relative globs that {app} matches."""
    app_name: AppName | None = None
    """The source of a name that {app} also matches."""
    build: OneOrMore[Command] = Field(default_factory=list)
    """Commands that build a binary."""
    binaries: OneOrMore[str] = Field(default_factory=list)
    """Workspace globs that match the built app."""
    native_binaries: OneOrMore[str] = Field(default_factory=list)
    """Workspace globs that match the built app if the file has an ELF or Mach-O header."""
    rebuild: Command | None = None
    """The command that the dev loop runs at startup and on each change."""
    rebuild_output: str | None = None
    """A glob for the output of `rebuild`, which identifies rebuilds after a launch by path."""
    framework: OneOrMore[Program] = Field(default_factory=list)
    """Programs whose child processes never count as a bypass."""
    lookup: OneOrMore[Command] = Field(default_factory=list)
    lookup_files: OneOrMore[str] = Field(default_factory=list)
    programs: dict[Program, ProgramOptions] = Field(default_factory=dict)
    port: Annotated[str, AfterValidator(_validate_port)] = "{port}"
    """The value of PORT."""
    address: AddressOption | None = None
    before: dict[Program, Annotated[str, AfterValidator(_validate_script)]] = Field(default_factory=dict)
    """Shell code that a program's shim runs last. $1 is the shim directory, $2 the real program, then its arguments."""
    serve: ServeCommands | None = None
    """How the `http` grader runs the finished app."""


def format_port_variable(preset: DevLoopPreset | None, port: int) -> str:
    return (preset.port if preset else "{port}").replace("{port}", str(port))
