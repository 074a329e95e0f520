"""`protected-files`: files that the agent must not change, or may only add tests to."""

from pydantic import Field

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry
from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import StaticGrader
from evalfleet.graders.files.appended_tests import find_append_violations
from evalfleet.graders.files.contents import UnreadableError, is_unchanged, read_text
from evalfleet.graders.files.globs import GlobList, Globs
from evalfleet.records.task import FULL
from evalfleet.records.verdict import Verdict
from evalfleet.text import pluralize


class ProtectedFilesGrader(StaticGrader):
    paths: GlobList = Field(min_length=1)
    exclude: GlobList = Field(default_factory=list)
    allow_append: bool = False
    """Allow added tests that do not affect the existing ones."""

    def check(self, context: GradingContext) -> Verdict:
        globs = Globs(self.paths)
        protected = globs.select(context.before, self.exclude)
        violations = []
        for path, old in protected.items():
            violations += self._find_violations(old, context.after.get(path))
        literal_paths = (
            path for path in self.paths if path in context.after and context.after[path].kind != "directory"
        )
        violations += [f"{path} was created" for path in literal_paths if path not in context.before]
        # An ablation may have removed the files on purpose.
        if not protected and not violations and all(arm.ablation == FULL for arm in context.plan.arms):
            raise HarnessError(f"no file in the task matches {globs}; correct `paths`, or use `absent` to ban a file")
        return Verdict.from_failures(violations, f"{pluralize(len(protected), 'file')} intact")

    def _find_violations(self, old: Entry, new: Entry | None) -> list[str]:
        if is_unchanged(old, new):
            return []
        if new is None:
            return [f"{old.path} was deleted"]
        if new.kind != old.kind:
            return [f"{old.path} was replaced by a {new.kind}"]
        try:
            old_text, new_text = read_text(old), read_text(new)
            if self.allow_append:
                return find_append_violations(old.path, old_text, new_text)
        except UnreadableError as error:
            return [f"{old.path} was changed ({error})"]
        pairs = enumerate(zip(old_text.split("\n"), new_text.split("\n"), strict=False), 1)
        line = next((line for line, (first, second) in pairs if first != second), old_text.count("\n") + 1)
        if old_text == new_text:
            return [f"{old.path} was changed in its encoding"]
        hint = "; it only has additions, which `allow_append: true` accepts"
        return [f"{old.path}:{line} was changed{hint if _has_only_additions(old.path, old_text, new_text) else ''}"]


def _has_only_additions(path: str, old_text: str, new_text: str) -> bool:
    try:
        return new_text.count("\n") > old_text.count("\n") and not find_append_violations(path, old_text, new_text)
    except UnreadableError:
        return False
