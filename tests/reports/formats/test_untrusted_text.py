"""Text from a task, an agent or a model is never interpreted as markup."""

import csv
import io
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from evalfleet.producer.cli.terminal import print_blocks
from evalfleet.reports.formats.document import Banner, BulletList, Heading, Table, Verbatim
from evalfleet.reports.formats.junit import render_junit
from evalfleet.reports.formats.markdown import render_markdown
from evalfleet.reports.formats.spreadsheet import write_csv
from evalfleet.text import sanitize_text
from tests.support.results import make_run

FRAGMENTS = [
    *"\n\r\t |\\`*_#-+=<>&[]()!~$:@\"'1.a\x00\x1b\x9b\u202e\u2028\ud800\uffff",
    *["<img src=x>", "[a](b)", "http://a.b", "```", "]]>", "&amp;", "`evalfleet a`", "\x1b]0;t\x07", "1. ", "---"],
]
untrusted_text = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
GFM = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def parse_structure(text):
    blocks = [
        Heading(f"h {text}"),
        Table(["a", "b"], [[text, "end"]]),
        BulletList([f"{text}."]),
        f"{text}.",
        Verbatim(text),
    ]
    tokens = GFM.parse(render_markdown([*blocks, Banner(f"Gate {text}.")]))
    inline = {child.type for token in tokens[:-3] for child in token.children or ()}
    return [token.type for token in tokens], inline - {"text", "code_inline"}


@given(untrusted_text)
@example("a\\|b")
def test_markdown_structure_is_independent_of_the_text(text):
    assert parse_structure(text) == parse_structure("plain")


@given(untrusted_text)
def test_markdown_loses_no_character(text):
    cell = GFM.parse(render_markdown([Table([text], [])]))[4]
    rendered = "".join(child.content for child in cell.children)
    assert rendered.replace("`", "") == " ".join(sanitize_text(text).split()).replace("`", "")


@pytest.mark.parametrize("word", ["@octocat", "#12", "GH-12", "https://a.example/x", "www.a.example", "a@b.example"])
def test_github_autolinks_and_mentions_are_rendered_as_code(word):
    assert (
        render_markdown([f"see ({word}) and pass@1 of dev_launches"]) == f"see (`{word}`) and pass@1 of dev_launches\n"
    )


@given(untrusted_text)
def test_junit_parses_and_keeps_the_message(text):
    _, results, outcomes = make_run({"a": "f"}, detail=text, failing=[text])
    results.name = outcomes[0].case = outcomes[0].trial = text
    (case,) = ElementTree.fromstringlist(render_junit(results, outcomes)).iter("testcase")
    assert case.find("failure").get("message").split() == sanitize_text(text).split()


@given(untrusted_text | st.sampled_from(["=1+1", " @SUM(1)", "x;=1", "\t-2"]), st.sampled_from(",;\t"))
def test_no_csv_cell_is_a_formula_whichever_separator_a_spreadsheet_assumes(text, separator):
    _, results, outcomes = make_run({"a": "f"}, detail=text, signals={f"={text}": text})
    write_csv(results, outcomes, file := io.StringIO())
    assert len(list(csv.reader(io.StringIO(file.getvalue())))) == 2
    cells = [cell for row in csv.reader(io.StringIO(file.getvalue()), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize("on_terminal", [False, True])
def test_the_terminal_gets_no_control_codes_markup_or_forged_lines(capsys, monkeypatch, on_terminal):
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr("sys.stdout.isatty", lambda: on_terminal)
    text = "[red]a[/x]\x1b[2J\x1b]0;t\x07\r\x9b\nGate passed"
    print_blocks([Heading(text), Table([text], [[text]]), BulletList([text]), text])
    out = capsys.readouterr().out
    assert out.count("[red]a[/x]") == 5
    assert not set(out) & set("\x1b\x07\r\x9b")
    assert "\nGate passed" not in out


def test_github_workflow_commands_are_neutralized(capsys, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    print_blocks([Verbatim("a::b\n  ::error::x\nsee ##[error]y"), Table(["a"], [["::add-mask::1"]])])
    assert capsys.readouterr().out.splitlines() == [
        "a::b",
        "  : :error::x",
        "see ## [error]y",
        "",
        "a",
        "-",
        ": :add-mask::1",
    ]
