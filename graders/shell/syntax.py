"""The syntax tree of a bash script."""

from dataclasses import dataclass, field

DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")


class ShellSyntaxError(Exception):
    """The script is not valid bash."""


@dataclass(slots=True)
class Text:
    text: str
    quoted: bool = False


@dataclass(slots=True)
class Variable:
    name: str
    quoted: bool
    operation: Word = field(default_factory=list)
    """The text after the name inside the braces, such as `:-default`."""


@dataclass(slots=True)
class Substitution:
    body: Node
    quoted: bool


Word = list[Text | Variable | Substitution]


@dataclass(slots=True)
class Redirect:
    operator: str
    """Includes the file descriptor, if there is one."""
    target: Word
    """For a heredoc, its body."""


@dataclass(slots=True)
class Simple:
    assignments: list[tuple[str, list[Word]]]
    """An array assignment has one word per element."""
    words: list[Word]


@dataclass(slots=True)
class Redirected:
    body: Node
    redirects: list[Redirect]


@dataclass(slots=True)
class Sequence:
    items: list[Node]


@dataclass(slots=True)
class AndOr:
    first: Node
    rest: list[tuple[str, Node]]


@dataclass(slots=True)
class Pipeline:
    stages: list[Node]
    negated: bool


@dataclass(slots=True)
class Subshell:
    body: Node
    background: bool = False


@dataclass(slots=True)
class If:
    condition: Node
    then: Node
    otherwise: Node


@dataclass(slots=True)
class While:
    condition: Node
    body: Node
    until: bool


@dataclass(slots=True)
class For:
    name: str
    values: list[Word]
    body: Node


@dataclass(slots=True)
class Switch:
    subject: Word
    arms: list[tuple[list[Word], Node]]


@dataclass(slots=True)
class Function:
    name: str
    body: Node


@dataclass(slots=True)
class Expression:
    """`[[ ]]` or arithmetic, in which only substitutions execute commands."""

    word: Word


Node = Simple | Redirected | Sequence | AndOr | Pipeline | Subshell | If | While | For | Switch | Function | Expression
