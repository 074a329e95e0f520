"""Rules that count uses of a construct: `keep` and `forbid`."""

import re
from collections import defaultdict
from collections.abc import Iterator

from evalfleet.graders.files.syntax_tree import Node
from evalfleet.graders.guardrails import value_guards
from evalfleet.graders.guardrails.project import Project
from evalfleet.graders.guardrails.reach import APP_WIDE, NO_COVERAGE
from evalfleet.graders.guardrails.rules import Construct, Rule
from evalfleet.graders.guardrails.typescript.values import Unknown, to_string


def find_forbidden_uses(constructs: list[Construct], before: Project, after: Project) -> Iterator[str]:
    old, new = before.find_uses(constructs), after.find_uses(constructs)
    if len(new) > len(old):
        for use in _find_unmatched(new, old):
            yield f"{use.location}: introduces `{use.excerpt}`{_format_option(constructs, use)}"


def _format_option(constructs: list[Construct], use: Node) -> str:
    """Return a suffix that names the forbidden option, if `use` is truncated in the message."""
    named = [item for item in constructs if use.arguments and use.callee.excerpt in item.call] or constructs
    settings = [f"{option}: {item.value[0]}" for item in named if item.call for option in item.option]
    return f" with {' or '.join(settings)}" if settings and use.arguments and "..." in use.excerpt else ""


def _find_unmatched(uses: list[Node], others: list[Node]) -> list[Node]:
    """Return the nodes of `uses` without a counterpart in `others`, matching within a file first."""
    for key in (lambda use: (use.path, use.excerpt), lambda use: use.excerpt):
        by_key = defaultdict[object, list[Node]](list)
        for use in others:
            by_key[key(use)].append(use)
        uses = [use for use in uses if not (by_key[key(use)] and by_key[key(use)].pop())]
        others = [use for remaining in by_key.values() for use in remaining]
    return uses


def find_lost_guards(rule: Rule, before: Project, after: Project) -> Iterator[str]:
    old, new = _get_coverage(rule, before), _get_coverage(rule, after)
    # Compare each stage separately, so that a defect in the base cannot mask a new one. A guard whose result is
    # discarded has no effect, but one that is called for its side effect has no result to use.
    for is_counted in (lambda paths: True, bool, _has_coverage):
        previous, current = ([use for use, paths in version.items() if is_counted(paths)] for version in (old, new))
        if (count := sum(_count_copies(use, before, after) for use in current)) < len(previous):
            bypassed = [use for use in new if new[use] and use not in current]
            yield from (f"{use.location}: `{use.excerpt}` covers {min(new[use])}" for use in bypassed)
            summary = f"{len(previous)} before, {count} now"
            for use in [] if bypassed else _find_unmatched(previous, current):
                yield f"{use.location}: `{use.excerpt}` was removed or no longer takes effect ({summary})"
            return
    if not rule.middleware:
        yield from value_guards.find_unguarded_names(list(old), list(new), before, after)
        if rule.undone_by:  # part of a value such as a schema, so it cannot move to middleware
            yield from value_guards.find_unguarded_routes(list(old), list(new), before, after)
            yield from value_guards.find_undone(set(rule.undone_by), set(old), set(new), before, after)
    elif any(APP_WIDE in paths for paths in old.values()) and all(APP_WIDE not in paths for paths in new.values()):
        for use in filter(new.get, new):
            yield f"{use.location}: `{use.excerpt}` is no longer app-wide; it covers {', '.join(sorted(new[use]))}"
    elif not any(APP_WIDE in paths for paths in new.values()):
        # A path may be the prefix of a mounted app, so it is taken to cover the paths below it.
        covered = after.bypasses.find_exempt_paths(f"{path.rstrip('/*')}/*" for paths in new.values() for path in paths)
        for use, paths in old.items():
            if lost := (before.bypasses.find_exempt_paths(paths) & after.bypasses.paths) - covered:
                yield f"{use.location}: `{use.excerpt}` no longer covers {min(lost)}"


def find_weakened_options(rule: Rule, before: Project, after: Project) -> Iterator[str]:
    """Yield weakened `rule.options`. One matching guard suffices. An unknown value matches if the base had it."""
    for option, regexes in rule.options.items():
        old, new = (list(_read_option(rule, option, project)) for project in (before, after))
        for regex in regexes if new else []:
            matching = {value for _, values in old + new for value in values if re.fullmatch(regex, value)}
            matching |= {value for _, values in old for value in values if value.startswith("`")}
            accepted = [values for _, values in old if values <= matching]
            if accepted and not any(values <= matching for _, values in new):
                previous, current = (", ".join(sorted(values)) for values in (accepted[0], new[0][1]))
                yield f"{new[0][0].location}: {option} went from {previous} to {current}"
                break


def _read_option(rule: Rule, option: str, project: Project) -> Iterator[tuple[Node, set[str]]]:
    """Yield each guard with the values of `option`: only the app-wide guards, if there are any."""
    guards = _find_live_guards(rule, project)
    found = [(use, *coverage) for use in guards for coverage in project.tracer.trace_guard(use, rule.methods)]
    for use, _, calls in [item for item in found if item[1] == APP_WIDE] or found:
        values = set(project.evaluate.get_argument(use, 0, calls))
        for names in option.split("."):
            values = project.evaluate.find_member(values, names.split("|"))
        items = project.evaluate.flatten_arrays(values)
        yield use, {f"`{item.text}`" if isinstance(item, Unknown) else to_string(item) for item in items}


def _get_coverage(rule: Rule, project: Project) -> dict[Node, set[str]]:
    coverage = {}
    for use in _find_live_guards(rule, project):
        paths = {path for path, _ in project.tracer.trace_guard(use, rule.methods)}
        reason = project.bypasses.find_bypass_reason(use, rule.limit, rule.methods) if paths and rule.limit else None
        coverage[use] = {NO_COVERAGE + reason} if reason else paths
    return coverage


def _has_coverage(paths: set[str]) -> bool:
    return any(not path.startswith(NO_COVERAGE) for path in paths)


def _find_live_guards(rule: Rule, project: Project) -> list[Node]:
    uses = [use for use in project.find_uses(rule.keep, as_guard=True) if use in project.live.nodes]
    guards, methods = set(uses), set(rule.undone_by)
    return [use for use in uses if not (methods and value_guards.is_undone(use, guards, methods, project))]


def _count_copies(use: Node, before: Project, after: Project) -> int:
    """Return the number of guards that `use` represents: one per reference if extracted to a new constant or helper."""
    boundaries = ("variable_declarator", "function_declaration", "expression_statement", "program")
    name = next(parent for parent in use.iter_ancestors() if parent.type in boundaries).get("name")
    is_renamed = value_guards.find_holder(use) and use.excerpt in before.initializers
    if name is None or name.text in before.declared or is_renamed:
        return 1
    return max(1, sum(reference in after.live.nodes for reference in after.program.references[name]))
