"""A recursive-descent parser for bash."""

import codecs
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

from evalfleet.graders.shell import syntax
from evalfleet.graders.shell.syntax import Node, Redirect, ShellSyntaxError, Substitution, Text, Variable, Word

_BLANKS = re.compile(r"(?:[ \t]+|\\\n)*(?:#[^\n]*)?")
_BARE = re.compile(r"""[^\s;&|()<>\\'"$`]+|[^\S \t\n]""")
_PLAIN = re.compile(r"""[^\\'"$`}()\]]+|[\s\S]""")
_VARIABLE = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]")
_SINGLE = re.compile(r"'([^']*)'")
_ANSI_C = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_BACKTICKS = re.compile(r"`((?:[^`\\]|\\.)*+)`", re.DOTALL)
_DELIMITER = re.compile(r"""(?:[^\s;&|()<>\\'"]|\\.|'[^']*'|"[^"]*")++""")
_REDIRECT = re.compile(r"(?:\d+|\{\w+\})?(?:<<<|<<-?|<[&>]|>[>&|]|[<>](?!\())|&>>?")
_PARENTHESIS = re.compile(r"[()]")
_LINE = re.compile(r"([^\n]*)\n?")
_END = r"(?=[\s;&|()<>]|\Z)"
_OPENER = re.compile(rf"(?:if|while|until|for|select|case|function|coproc|\{{|\[\[){_END}|\(")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;&?|;&|\Z")
_PREFIX = re.compile(r"(?:!|time(?:[ \t]+-p)?)(?=\s)")
_IN = re.compile(rf"in{_END}")
_AND_OR = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*(?:\[[^\]\s]*\])?)(\+?)=")
_FUNCTION = re.compile(r"([\w.:-]+)[ \t]*\([ \t]*\)")
_NAME = re.compile(r"[\w.:-]+")
_COPROCESS_NAME = re.compile(r"\w+[ \t]+(?=[{(])")
_TEST_OPERATOR = re.compile(r"[\s&|()<>]")
_TEST_END = re.compile(rf"\]\]{_END}")
_DECLARATIONS = [[Text(name)] for name in syntax.DECLARATIONS]


def decode_escapes(text: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # Python warns about unrecognized escapes
        return codecs.decode(text.encode("latin-1", "backslashreplace"), "unicode_escape", "replace")


class Parser:
    def __init__(self, source: str) -> None:
        self.source, self.offset = source, 0
        self._heredocs: list[tuple[Redirect, str]] = []

    def parse_lines(self) -> Iterator[Node]:
        """Yield each top-level line, stopping at the first syntax error."""
        with suppress(ShellSyntaxError, RecursionError):
            while True:
                self._skip_newlines()
                if self.offset >= len(self.source):
                    return
                items = [self._parse_statement()]
                while not self._accept_newline() and self.offset < len(self.source):
                    items.append(self._parse_statement())
                yield syntax.Sequence(items)

    def parse_block(self, closer: str) -> Node:
        """Parse commands up to and including the token `closer`."""
        return self._parse_until(closer)[0]

    def _match_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.offset):
            self.offset = found.end()
        return found

    def _is_next(self, *texts: str) -> bool:
        return self.source.startswith(texts, self.offset)

    def _accept(self, text: str) -> bool:
        if found := self._is_next(text):
            self.offset += len(text)
        return found

    def _skip_blanks(self) -> None:
        self._match_pattern(_BLANKS)

    def _accept_newline(self) -> bool:
        self._skip_blanks()
        if found := self._accept("\n"):
            for redirect, delimiter in self._heredocs:
                redirect.target = self._parse_heredoc(delimiter, strip_tabs=redirect.operator.endswith("-"))
            self._heredocs = []
        return found

    def _skip_newlines(self) -> None:
        while self._accept_newline():
            pass

    def _parse_redirect(self) -> Redirect | None:
        self._skip_blanks()
        if not (operator := self._match_pattern(_REDIRECT)):
            return None
        redirect = Redirect(operator[0], [])
        self._skip_blanks()
        if operator[0].rstrip("-").lstrip("0123456789") == "<<" and (delimiter := self._match_pattern(_DELIMITER)):
            self._heredocs.append((redirect, delimiter[0]))
        elif target := self._parse_word():
            redirect.target = target
        else:
            raise ShellSyntaxError
        return redirect

    def _parse_heredoc(self, delimiter: str, strip_tabs: bool) -> Word:
        end, lines = re.sub(r"""['"\\]""", "", delimiter), []
        while self.offset < len(self.source) and (found := self._match_pattern(_LINE)):
            line = found[1].lstrip("\t") if strip_tabs else found[1]
            if line == end:
                break
            lines.append(f"{line}\n")
        body = "".join(lines)
        try:
            return Parser(body)._parse_text("", quoted=True) if end == delimiter else [Text(body, True)]
        except ShellSyntaxError:  # bash reports this only at run time, and the script continues
            return [Text(body, True)]

    def _parse_word(self) -> Word:
        """Parse a word. Return an empty list if none starts at `offset`."""
        word: Word = []
        while True:
            if bare := self._match_pattern(_BARE):
                word.append(Text(bare[0]))
                if bare[0][-1] in "?*+@!" and self._accept("("):
                    word += [Text("("), *self._parse_text(")"), Text(")")]
            elif self._accept("<(") or self._accept(">("):
                word.append(Substitution(syntax.Expression([Substitution(self.parse_block(")"), True)]), True))
            elif self._is_next("\\", "'", '"', "$", "`"):
                word += self._parse_special(quoted=False)
            else:
                return word

    def _parse_text(self, closer: str, *, quoted: bool = False) -> Word:
        """Parse text up to `closer`, treating blanks and operators as literal. An empty `closer` parses to the end."""
        word: Word = [Text("", True)] if quoted else []
        depth = 0
        while depth or not (self._accept(closer) if closer else self.offset >= len(self.source)):
            if self._is_next("\\", "$", "`") or (not quoted and self._is_next("'", '"')):
                word += self._parse_special(quoted)
            elif plain := self._match_pattern(_PLAIN):
                if closer.startswith(")"):
                    depth += (plain[0] == "(") - (plain[0] == ")")
                word.append(Text(plain[0], quoted))
            else:
                raise ShellSyntaxError
        return word

    def _parse_arithmetic(self) -> syntax.Expression | None:
        """Parse `((...))`. Return None if no `))` closes it, in which case it is two subshells."""
        depth = 0
        for parenthesis in _PARENTHESIS.finditer(self.source, self.offset + 2) if self._is_next("((") else ():
            depth += 1 if parenthesis[0] == "(" else -1
            if depth < 0:
                if not self.source.startswith(")", parenthesis.end()):
                    return None
                self.offset += 2
                return syntax.Expression(self._parse_text("))"))
        return None

    def _parse_special(self, quoted: bool) -> Word:
        if self._accept("\\"):
            escaped = self.source[self.offset : self.offset + 1]
            self.offset += len(escaped)
            backslash = "\\" if quoted and escaped not in '$`"\\' else ""
            return [] if escaped == "\n" else [Text(backslash + escaped, True)]
        if single := self._match_pattern(_SINGLE):
            return [Text(single[1], True)]
        if self._accept('"') or (not quoted and self._accept('$"')):
            return self._parse_text('"', quoted=True)
        if backticks := self._match_pattern(_BACKTICKS):
            script = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", backticks[1])
            return [Substitution(syntax.Sequence(list(Parser(script).parse_lines())), quoted)]
        if not quoted and (ansi := self._match_pattern(_ANSI_C)):
            return [Text(decode_escapes(ansi[1]), True)]
        if not self._accept("$"):
            raise ShellSyntaxError
        return [self._parse_dollar(quoted)]

    def _parse_dollar(self, quoted: bool) -> Text | Variable | Substitution:
        if expression := self._parse_arithmetic():
            return Substitution(expression, quoted)
        if self._accept("("):
            pending_heredocs, self._heredocs = self._heredocs, []
            body = self.parse_block(")")
            self._heredocs = pending_heredocs
            return Substitution(body, quoted)
        braced, name = self._accept("{"), self._match_pattern(_VARIABLE)
        if braced:
            return Variable(name[0] if name else "", quoted, self._parse_text("}"))
        return Variable(name[0], quoted) if name else Text("$", quoted)

    def _parse_until(self, *closers: str) -> tuple[Node, str]:
        items = []
        self._skip_newlines()
        while not (closer := self._match_pattern(_CLOSER)):
            items.append(self._parse_statement())
            self._skip_newlines()
        if closer[0] not in closers:
            raise ShellSyntaxError
        return syntax.Sequence(items), closer[0]

    def _parse_statement(self) -> Node:
        node, rest = self._parse_pipeline(), []
        while operator := self._match_pattern(_AND_OR):
            self._skip_newlines()
            rest.append((operator[0], self._parse_pipeline()))
        node = syntax.AndOr(node, rest) if rest else node
        if self._accept("&"):
            return syntax.Subshell(node, background=True)
        if not (_CLOSER.match(self.source, self.offset) or self._accept(";") or self._is_next("\n")):
            raise ShellSyntaxError
        return node

    def _parse_pipeline(self) -> Node:
        negated = False
        while prefix := self._match_pattern(_PREFIX):
            negated ^= prefix[0] == "!"
            self._skip_blanks()
        stages = [self._parse_command()]
        while self._match_pattern(_PIPE):
            self._skip_newlines()
            stages.append(self._parse_command())
        return syntax.Pipeline(stages, negated) if negated or len(stages) > 1 else stages[0]

    def _parse_command(self) -> Node:
        redirects: list[Redirect] = []
        node: Node
        if _CLOSER.match(self.source, self.offset):
            raise ShellSyntaxError
        if expression := self._parse_arithmetic():
            node = expression
        elif opener := self._match_pattern(_OPENER):
            self._skip_blanks()
            node = self._parse_compound(opener[0])
        elif function := self._match_pattern(_FUNCTION):
            node = self._parse_function(function[1])
        else:
            node = self._parse_simple(redirects)
        while redirect := self._parse_redirect():
            redirects.append(redirect)
        return syntax.Redirected(node, redirects) if redirects else node

    def _parse_simple(self, redirects: list[Redirect]) -> Node:
        node = syntax.Simple([], [])
        while True:
            if redirect := self._parse_redirect():
                redirects.append(redirect)
            elif (not node.words or node.words[0] in _DECLARATIONS) and (name := self._match_pattern(_ASSIGNMENT)):
                node.assignments.append((name[1], self._parse_values(name[1], appended=bool(name[2]))))
            elif word := self._parse_word():
                node.words.append(word)
            elif node.words or node.assignments or redirects:
                return node
            else:
                raise ShellSyntaxError

    def _parse_values(self, name: str, appended: bool) -> list[Word]:
        if self._accept("("):
            old: list[Word] = [[Variable(name, True, [Text("[@]")])]]
            return old * appended + self._parse_array()
        return [[Variable(name, True), *self._parse_word()] if appended else self._parse_word()]

    def _parse_words(self) -> list[Word]:
        words = []
        self._skip_blanks()
        while word := self._parse_word():
            words.append(word)
            self._skip_blanks()
        return words

    def _parse_array(self) -> list[Word]:
        words = self._parse_words()
        while self._accept_newline():
            words += self._parse_words()
        self._expect(")")
        return words

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise ShellSyntaxError

    def _parse_compound(self, opener: str) -> Node:
        match opener:
            case "(":
                return syntax.Subshell(self.parse_block(")"))
            case "{":
                return self.parse_block("}")
            case "if":
                return self._parse_if()
            case "while" | "until":
                return syntax.While(self.parse_block("do"), self.parse_block("done"), opener == "until")
            case "for" | "select":
                return self._parse_for()
            case "case":
                return self._parse_case()
            case "coproc":
                self._match_pattern(_COPROCESS_NAME)
                return syntax.Subshell(self._parse_command(), background=True)
            case "function":
                name = self._match_pattern(_FUNCTION) or self._match_pattern(_NAME)
                return self._parse_function(name[0].rstrip("() \t") if name else "")
        return self._parse_test()

    def _parse_function(self, name: str) -> Node:
        self._skip_newlines()
        return syntax.Function(name, self._parse_command())

    def _parse_if(self) -> Node:
        condition = self.parse_block("then")
        then, closer = self._parse_until("elif", "else", "fi")
        if closer == "elif":
            return syntax.If(condition, then, self._parse_if())
        return syntax.If(condition, then, self.parse_block("fi") if closer == "else" else syntax.Sequence([]))

    def _parse_for(self) -> Node:
        counter, name = self._parse_arithmetic(), self._match_pattern(_NAME)
        self._skip_newlines()
        values: list[Word] = self._parse_words() if self._match_pattern(_IN) else [[Variable("@", True)]]
        self._accept(";")
        self._skip_newlines()
        if self._accept("{"):
            body = self.parse_block("}")
        else:
            self._expect("do")
            body = self.parse_block("done")
        return syntax.While(counter, body, False) if counter else syntax.For(name[0] if name else "", values, body)

    def _parse_case(self) -> Node:
        node, closer = syntax.Switch(self._parse_word(), []), ""
        self._skip_newlines()
        self._expect("in")
        while closer != "esac":
            self._skip_newlines()
            if self._accept("esac"):
                break
            self._accept("(")
            patterns = self._parse_words()
            while self._accept("|"):
                patterns += self._parse_words()
            self._expect(")")
            body, closer = self._parse_until(";;", ";&", ";;&", "esac")
            node.arms.append((patterns, body))
        return node

    def _parse_test(self) -> Node:
        parts: Word = []
        while not self._match_pattern(_TEST_END):
            if word := self._parse_word():
                parts += word
            elif not self._match_pattern(_TEST_OPERATOR):
                raise ShellSyntaxError
        return syntax.Expression(parts)
