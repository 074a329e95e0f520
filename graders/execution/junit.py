"""JUnit report parsing. A runner can exit with 0 without running a test, so the exit code is not enough."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.files.contents import UnreadableError

_MAX_REPORT_BYTES = 64 << 20
_MAX_DEPTH = 100
_SCRIPT_SUFFIX = re.compile(r"\.[cm]?[jt]sx?$")


@dataclass
class JUnitCase:
    name: str
    groups: tuple[str, ...]
    classname: str
    file: str
    outcome: Literal["passed", "failed", "skipped"]
    message: str

    @property
    def is_whole_file(self) -> bool:
        """Node reports a file that ran no test as one test, named after the file."""
        name = self.name.removeprefix("./")
        is_path = f"/{self.file}".endswith(f"/{name}") or name == self.file if self.file else " " not in name
        return self.classname == "test" and not self.groups and is_path and bool(_SCRIPT_SUFFIX.search(name))

    def get_id(self, workspace_path: str) -> str:
        """Return the most specific name of this test. It does not depend on `workspace_path`."""
        if self.classname not in ("test", ""):  # Node gives every test the class `test`
            return f"{self.classname}::{self.name}"
        file = self.file.removeprefix(f"{workspace_path}/")
        return " > ".join(filter(None, [file, *self.groups, self.name]))

    def list_names(self) -> set[str]:
        """Return this test's name, with and without its class or groups, and the name of each of those."""
        short_name = self.name.rpartition(" > ")[2].partition("[")[0]
        owners = {self.classname, self.classname.rpartition(".")[2], " > ".join(self.groups), *self.groups}
        separators = ".", "::", " > ", " "
        full_names = (f"{owner}{sep}{name}" for owner in owners for sep in separators for name in self._own_names)
        return {self.name, short_name, *owners, *full_names}

    def list_dotted_names(self) -> set[str]:
        """Return the pytest node ids that select this test, with dots as separators."""
        return {self.classname, *(f"{self.classname}.{name}" for name in self._own_names)}

    @property
    def _own_names(self) -> tuple[str, str]:
        return self.name, self.name.partition("[")[0]  # pytest adds a test's parameters in brackets


def group_by_id(cases: Iterable[JUnitCase], workspace_path: str) -> dict[str, list[JUnitCase]]:
    """Group the tests among `cases` by id. Node allows several tests to have the same name."""
    groups = defaultdict(list)
    for case in cases:
        if not case.is_whole_file:
            groups[case.get_id(workspace_path)].append(case)
    return dict(groups)


def find_cases(cases: list[JUnitCase], queries: list[str], workspace_path: str) -> dict[str, list[JUnitCase]]:
    """Return the tests that each query selects: those with that id, or else all that have that name."""
    by_id = group_by_id(cases, workspace_path) if queries else {}
    found = {query: by_id.get(query, []) for query in queries}
    names = {query for query in queries if query not in by_id}
    by_dotted_name = defaultdict(set)
    for query in names:
        path, bracket, parameters = query.partition("[")
        by_dotted_name[re.sub(r"(\.py)?::|/", ".", path) + bracket + parameters].add(query)
    for case in chain.from_iterable(by_id.values()) if names else ():
        node_ids = (by_dotted_name.get(name, ()) for name in case.list_dotted_names())
        for query in (case.list_names() & names).union(*node_ids):
            found[query].append(case)
    return found


def read_cases(report: Entry) -> list[JUnitCase]:
    if report.size > _MAX_REPORT_BYTES:
        raise UnreadableError(
            f"{report.path} is too large: {report.size:,} bytes, and the limit is {_MAX_REPORT_BYTES:,}"
        )
    try:
        with report.open() as file:
            return list(_parse_cases(ElementTree.iterparse(file, ("start", "end"), forbid_dtd=True)))
    except (ParseError, DefusedXmlException, LookupError, ValueError) as error:
        raise UnreadableError(f"{report.path} is not a JUnit report: {error}") from None


def _parse_cases(events: Iterator[tuple[str, Element]]) -> Iterator[JUnitCase]:
    ancestors: list[Element] = []
    for event, element in events:
        if event == "start":
            ancestors.append(element)
            if len(ancestors) > _MAX_DEPTH or ancestors[0].tag not in ("testsuites", "testsuite"):
                raise ValueError(f"unexpected <{element.tag}>")
            continue
        ancestors.pop()
        is_in_case = any(ancestor.tag == "testcase" for ancestor in ancestors)
        # A failure outside any test case is a hook's, or the whole suite's.
        if element.tag == "testcase" or (element.tag in ("failure", "error") and not is_in_case):
            groups = tuple(ancestor.get("name", "") for ancestor in ancestors if ancestor.tag == "testsuite")
            yield _parse_case(element, groups)
        if ancestors and not is_in_case:
            del ancestors[-1][:]


def _parse_case(element: Element, groups: tuple[str, ...]) -> JUnitCase:
    case = JUnitCase(
        element.get("name", "(suite)"), groups, element.get("classname", ""), element.get("file", ""), "passed", ""
    )
    failures = [*element.iter("failure"), *element.iter("error")]
    if element.find("skipped") is not None or element.get("status") in ("notrun", "skipped", "disabled"):
        case.outcome = "skipped"
    # Node lets a test marked `todo` fail.
    if failures and element.find("skipped[@type='todo']") is None:
        case.outcome = "failed"
        case.message = " ".join((failures[0].get("message") or failures[0].text or "")[:300].split())
    return case
