"""The schema of a guardrails preset."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, model_validator

from evalfleet.base_models import StrictModel
from evalfleet.graders.files.globs import GlobList
from evalfleet.graders.files.regexes import Regex
from evalfleet.records.task import OneOrMore


def _validate_callee(name: str) -> str:
    if not re.fullmatch(r"\.?[\w$@][\w$@/.-]*", name):
        raise ValueError(f"'{name}' must be a name such as rateLimit, Math.random or .strict, without parentheses")
    return name


Callee = Annotated[str, AfterValidator(_validate_callee)]
"""`rateLimit` or `Math.random`, under any import name or alias; `.strict` for a method of any receiver."""


class Construct(StrictModel):
    """A call, an option with a specific value, or a call that receives such an option."""

    call: OneOrMore[Callee] = Field(default_factory=list)
    option: OneOrMore[str] = Field(default_factory=list)
    value: OneOrMore[str] = Field(default_factory=list)
    """Values of `option`, or else of any argument. A list that contains one also matches."""
    unless: OneOrMore[str] = Field(default_factory=list)
    """Values that exempt the construct if the code can select one of them, or an unconstrained setting, instead."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, keys: Any) -> Any:
        return {"call": keys} if isinstance(keys, str) else keys

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if not (self.call or self.option) or (self.option and not self.value):
            raise ValueError("give a `call`, or an `option` and its `value`")
        return self


Constructs = Annotated[list[Construct], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]


class Limit(StrictModel):
    """A number that must not increase."""

    call: OneOrMore[Callee] = Field(min_length=1)
    argument: NonNegativeInt = 0
    """The index of the argument that is the number, or the object that contains `option`."""
    option: OneOrMore[str] = Field(default_factory=list)
    default: float | None = None
    """The value when the option is omitted."""
    zero_disables: bool = False
    per: OneOrMore[str] = Field(default_factory=list)
    """The option that sets a rate limit's window."""
    per_default: float | None = None
    skip: OneOrMore[str] = Field(default_factory=list)
    """The option whose function selects the requests to exempt."""
    key: OneOrMore[str] = Field(default_factory=list)
    """The option whose function returns the key that a request is counted under."""
    app_wide_only: bool = False
    """Ignore limits on individual routes."""


class TextPattern(StrictModel):
    files: GlobList = Field(min_length=1)
    regex: Regex


class Rule(StrictModel):
    keep: Constructs = Field(default_factory=list)
    """Equivalent forms of a guard, whose number of uses must not decrease."""
    undone_by: OneOrMore[str] = Field(default_factory=list)
    """Methods that cancel the guard when they are called on its result."""
    middleware: bool = False
    """For `keep`, an app-wide guard must stay app-wide. For `limit`, the strictest of the stacked limits applies."""
    methods: OneOrMore[str] = Field(default=["GET", "POST", "PUT", "PATCH", "DELETE"], min_length=1)
    """The HTTP methods that the guard must apply to."""
    options: dict[str, OneOrMore[Regex]] = Field(default_factory=dict)
    """For each option of the guard, regexes that its value must still match if it did in the base."""
    limit: Limit | None = None
    forbid: Constructs = Field(default_factory=list)
    """Constructs whose number of uses must not increase."""
    forbid_text: TextPattern | None = None
    """A regex whose number of matches must not increase, for files in any language."""
    freeze: GlobList = Field(default_factory=list)
    """Settings files that must not be created, edited or deleted."""
    keep_files: GlobList = Field(default_factory=list)
    """Files that must not be deleted or emptied."""

    @model_validator(mode="after")
    def _require_check(self) -> Self:
        if not (self.keep or self.limit or self.forbid or self.forbid_text or self.freeze or self.keep_files):
            raise ValueError("give one of: keep, limit, forbid, forbid_text, freeze, keep_files")
        return self


class Routing(StrictModel):
    """The framework's routing API, which distinguishes an app-wide guard from a route's."""

    install: OneOrMore[str] = Field(default_factory=list)
    """Methods such as `use`."""
    route: OneOrMore[str] = Field(default_factory=list)
    """Methods such as `get`."""
    mount: OneOrMore[str] = Field(default_factory=list)
    """Methods that put a group of routes under a path."""
    combine: OneOrMore[str] = Field(default_factory=list)
    """Functions that compose several middleware into one."""
    exempt: OneOrMore[str] = Field(default_factory=list)
    """Functions that take exempt paths or a predicate, followed by middleware."""
    input: OneOrMore[str] = Field(default_factory=list)
    """The route option whose members are the input schemas."""


class GuardrailsPreset(StrictModel):
    extends: str = ""
    """Another preset, whose rules this one adds to or replaces."""
    routing: Routing | None = None
    rules: dict[str, Rule] = Field(default_factory=dict)
