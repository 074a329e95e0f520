"""`guardrails`: the project's security guards must be no weaker after the agent's work than before it."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from evalfleet.errors import HarnessError, format_unknown_name_error
from evalfleet.filesystem.trees import Entry
from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import StaticGrader
from evalfleet.graders.files.contents import UnreadableError
from evalfleet.graders.files.globs import GlobList, Globs, find_escaping_symlinks
from evalfleet.graders.files.syntax_tree import SUFFIXES, find_syntax_errors
from evalfleet.graders.guardrails.files import find_deleted_files, find_edited_settings, find_forbidden_text
from evalfleet.graders.guardrails.limits import find_raised_limits
from evalfleet.graders.guardrails.project import Project
from evalfleet.graders.guardrails.rules import GuardrailsPreset, Routing, Rule
from evalfleet.graders.guardrails.uses import find_forbidden_uses, find_lost_guards, find_weakened_options
from evalfleet.graders.presets.loader import load_preset
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.text import pluralize

# Tests may use forbidden constructs, and guards in them protect nothing. Files that the app imports are always read.
_TESTS = ["**/*.{test,spec,d}.*", "**/{test,tests,__tests__,__mocks__}"]
_NON_PRODUCTION = ["{dist,build,coverage,generated,scripts,examples,docs,e2e,.*}/**"]


def _resolve_preset(name: str, info: ValidationInfo, seen: tuple[str, ...] = ()) -> GuardrailsPreset:
    if name in seen:
        raise ValueError(f"the preset '{name}' extends itself")
    preset = load_preset("guardrails", name, GuardrailsPreset, info)
    parent = _resolve_preset(preset.extends, info, (*seen, name)) if preset.extends else GuardrailsPreset()
    return GuardrailsPreset(routing=preset.routing or parent.routing, rules=parent.rules | preset.rules)


class Guardrails(StaticGrader):
    preset: str | None = None
    rules: dict[str, Rule] = Field(default_factory=dict)
    """Additional rules. Each replaces the preset's rule of the same name."""
    skip: OneOrMore[str] = Field(default_factory=list)
    """Names of rules to disable."""
    files: GlobList = Field(default_factory=list)
    """The app's source. Default: all TypeScript and JavaScript but tests, scripts and build output."""
    exclude: GlobList = Field(default_factory=list)
    _preset: GuardrailsPreset = PrivateAttr()

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, name: str | None, info: ValidationInfo) -> str | None:
        if name:
            _resolve_preset(name, info)
        return name

    @model_validator(mode="after")
    def _merge_rules(self, info: ValidationInfo) -> Self:
        self._preset = _resolve_preset(self.preset, info) if self.preset else GuardrailsPreset()
        rules = self._preset.rules | self.rules
        for name in self.skip:
            if name not in rules:
                raise ValueError(f"skip: {format_unknown_name_error('rule', name, rules)}")
        self._preset.rules = {name: rule for name, rule in rules.items() if name not in self.skip}
        if not self._preset.rules:
            raise ValueError("there are no rules to check; give a `preset` or `rules`")
        return self

    def check(self, context: GradingContext) -> Verdict:
        rules = self._preset.rules
        errors = [f"{text} [{name}]" for name, rule in rules.items() for text in _check_files(rule, context)]
        scope = ""
        if any(rule.keep or rule.limit or rule.forbid for rule in rules.values()):
            try:
                before, after = self._load_projects(context)
            except UnreadableError as error:
                return Verdict.from_failures([str(error), *errors], "")
            errors[:0] = [f"{text} [{name}]" for name in rules for text in _check_source(rules[name], before, after)]
            scope = f" in {pluralize(len(after.program.files), 'source file')}"
        return Verdict.from_failures(errors, f"{pluralize(len(rules), 'rule')} held{scope}")

    def _load_projects(self, context: GradingContext) -> tuple[Project, Project]:
        source = Globs(self.files or [f"**/*{suffix}" for suffix in SUFFIXES])
        exclude = self.exclude + _TESTS + ([] if self.files else _NON_PRODUCTION)
        if links := find_escaping_symlinks(context, source, exclude):
            raise UnreadableError(links[0])
        old, new = (_list_sources(source.select(tree, exclude)) for tree in (context.before, context.after))
        routing = self._preset.routing or Routing()
        try:
            before = Project(context.before, old, routing)
        except UnreadableError as error:
            raise HarnessError(f"the task's own {error}; list it under the grader's `exclude`") from None
        after = Project(context.after, new, routing, before)
        for path, root in after.program.files.items():
            # Syntax errors that the base already has, such as syntax that the grammar lacks, are ignored.
            base_errors = find_syntax_errors(before.program.files[path]) if path in before.program.files else []
            if len(new_errors := find_syntax_errors(root)) > len(base_errors):
                raise UnreadableError(new_errors[0])
        return before, after


def _list_sources(entries: dict[str, Entry]) -> list[str]:
    return [path for path, entry in entries.items() if entry.kind == "file" and path.endswith(SUFFIXES)]


def _check_source(rule: Rule, before: Project, after: Project) -> Iterator[str]:
    lost = list(find_lost_guards(rule, before, after))
    yield from lost
    if not lost:
        if rule.limit:
            yield from find_raised_limits(rule.limit, rule, before, after)
        yield from find_weakened_options(rule, before, after)
    yield from find_forbidden_uses(rule.forbid, before, after)


def _check_files(rule: Rule, context: GradingContext) -> Iterator[str]:
    if rule.freeze:
        yield from find_edited_settings(rule.freeze, context)
    if rule.keep_files:
        yield from find_deleted_files(rule.keep_files, context)
    if rule.forbid_text:
        yield from find_forbidden_text(rule.forbid_text, context)
