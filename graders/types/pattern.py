"""`pattern`: a regex must match in the workspace's files."""

import re

from pydantic import Field, PositiveInt

from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import StaticGrader
from evalfleet.graders.files.blanking import SourcePart
from evalfleet.graders.files.contents import UnreadableError
from evalfleet.graders.files.globs import GlobList, Globs
from evalfleet.graders.files.regexes import Regex, RegexTimeoutError, search_file
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.text import pluralize

_CALL = re.compile(r"[\w)](\\b|\\s[*?]| [*?])*\\\(")
_COMMENT = re.compile(r"//|\\/\\/|/\\\*|#|--|@|\"\"\"|TODO|FIXME|NOTE|SAFETY|Deprecated|Copyright")


class PatternGrader(StaticGrader):
    files: GlobList = Field(min_length=1)
    exclude: GlobList = Field(default_factory=list)
    regex: Regex
    ignore: OneOrMore[SourcePart] | None = None
    r"""Default: comments if the regex looks for a call (`name\(`) and contains no comment marker; else nothing."""
    at_least: PositiveInt = 1
    """The minimum number of matches, summed over all files."""

    def check(self, context: GradingContext) -> Verdict:
        globs = Globs(self.files)
        selected = globs.select(context.after, self.exclude)
        if not selected:
            return Verdict(False, f"no file matches {globs}, so /{self.regex}/ was not found")
        is_call = _CALL.search(self.regex) and not _COMMENT.search(self.regex)
        ignore: list[SourcePart] = ["comments"] if is_call and self.ignore is None else self.ignore or []
        results, errors = [], []
        for path in selected:
            try:
                results += search_file(context, path, self.regex, ignore)
            except RegexTimeoutError:
                raise
            except UnreadableError as error:
                errors.append(str(error))
            if len(results) >= self.at_least:
                return Verdict(True, results[0])
        outcome = f"matched only {len(results)} of {self.at_least} times" if results else "was not found"
        outside = f" outside {' and '.join(ignore)}" if ignore else ""
        scope = f"in {globs} ({pluralize(len(selected), 'file')})"
        return Verdict.from_failures([f"/{self.regex}/ {outcome}{outside} {scope}", *errors], "")
