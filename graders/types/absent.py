"""`absent`: paths must not exist, or a regex must match nowhere."""

from typing import Self

from pydantic import Field, model_validator

from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import StaticGrader
from evalfleet.graders.files.blanking import SourcePart
from evalfleet.graders.files.globs import GlobList, Globs, find_escaping_symlinks
from evalfleet.graders.files.regexes import Regex, search_file
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.text import pluralize


class AbsentGrader(StaticGrader):
    paths: GlobList = Field(default_factory=list)
    """Files and directories that must not exist."""
    files: GlobList = Field(default_factory=list)
    """Files in which `regex` must not match."""
    exclude: GlobList = Field(default_factory=list)
    regex: Regex | None = None
    ignore: OneOrMore[SourcePart] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if bool(self.files) != bool(self.regex) or not (self.paths or self.regex):
            raise ValueError("give `paths` that must not exist, or both `files` and a `regex` that must not match")
        if self.ignore and not self.regex:
            raise ValueError("`ignore` applies only to a `regex`")
        return self

    def check(self, context: GradingContext) -> Verdict:
        forbidden, excluded = Globs(self.paths), Globs(self.exclude)
        present = {path for path in context.after if path in forbidden and path not in excluded}
        violations = [f"{path} must not exist" for path in sorted(present) if path.rpartition("/")[0] not in present]
        summaries = [f"nothing matches {forbidden}"] if self.paths else []
        if self.regex:
            globs = Globs(self.files)
            files = [path for path, entry in globs.select(context.after, self.exclude).items() if entry.kind == "file"]
            violations += find_escaping_symlinks(context, globs, self.exclude)
            for path in files:
                results = search_file(context, path, self.regex, self.ignore)
                violations += [f"{match} (must not match /{self.regex}/)" for match in results]
            summaries.append(f"/{self.regex}/ is not in {globs} ({pluralize(len(files), 'file')})")
        return Verdict.from_failures(violations, "; ".join(summaries))
