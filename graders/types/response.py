"""`response`: regexes that the agent's final answer must and must not match."""

from typing import Self

from pydantic import Field, model_validator

from evalfleet.graders.answers import get_final_answer
from evalfleet.graders.base import GradingContext
from evalfleet.graders.execution.static import ContextSnapshot, StaticGrader
from evalfleet.graders.files.regexes import Regex, find_matches
from evalfleet.records.task import OneOrMore
from evalfleet.records.verdict import Verdict
from evalfleet.store import layout


class ResponseGrader(StaticGrader):
    regex: OneOrMore[Regex] = Field(default_factory=list)
    """Each must match."""
    not_regex: OneOrMore[Regex] = Field(default_factory=list)
    """None may match."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if not (self.regex or self.not_regex):
            raise ValueError("give a `regex` that the answer must match, or a `not_regex` that it must not")
        return self

    def fetch(self, context: GradingContext) -> ContextSnapshot:
        return ContextSnapshot(context, before=False, after=False, files=[layout.TRANSCRIPT, layout.CONVERSATION])

    def check(self, context: GradingContext) -> Verdict:
        answer = get_final_answer(context)
        if not answer.text.strip():
            return Verdict(False, "the agent gave no answer")
        location = f"the answer (transcript line {answer.line})"
        unmatched = [regex for regex in self.regex if not find_matches(regex, answer.text, location)]
        violations = [f"{location} does not match /{regex}/" for regex in unmatched]
        for regex in self.not_regex:
            if results := find_matches(regex, answer.text, location):
                violations.append(f"{location} says `{results[0][1]}`, matching /{regex}/")
        return Verdict.from_failures(violations, f"{location} is as required")
