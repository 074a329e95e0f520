"""Checks the commands, links and generated pages in README.md and docs/."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from itertools import pairwise, takewhile
from urllib.parse import unquote, urlsplit

import pytest
import typer
from markdown_it import MarkdownIt

from evalfleet.graders.shell import extract_commands
from evalfleet.producer.cli.main import build_app
from scripts import stored_keys
from tests.support.cli import ROOT

APP = typer.main.get_command(build_app())
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def parse_tokens(page):
    return [
        item for token in MarkdownIt("js-default").parse(page.read_text()) for item in (token, *(token.children or []))
    ]


def iter_command_lines(page):
    """Yield the arguments of each `evalfleet` command, in a shell block, after a `$` prompt or in running text."""
    for token in parse_tokens(page):
        if token.type == "fence" and token.info in ("sh", "bash"):
            scripts = [token.content]
        elif token.type in ("fence", "code_inline"):
            scripts = re.findall(r"(?m)^(?:\$ )?((?:\./dev )?evalfleet (?:.*\\\n)*.*)", token.content)
        else:
            continue
        for script in scripts:
            invocations = [item.words for item in extract_commands(script) if "evalfleet" in item.words[:2]]
            yield from (
                words[words.index("evalfleet") + 1 :] for words in invocations if words[0] in ("evalfleet", "./dev")
            )


def find_unknown_name(arguments):
    """Return the first unknown command or flag. Inline code may omit operands, so they are not checked."""
    command = APP if not arguments or arguments[0].startswith("-") else APP.commands.get(arguments[0])
    if command is None:
        return f"no command {arguments[0]}"
    valid_flags = {"-h", "--help", *(name for item in command.params for name in (*item.opts, *item.secondary_opts))}
    arguments = list(takewhile("--".__ne__, arguments))  # the rest is another program's
    flags = [word.partition("=")[0] for word in arguments if re.fullmatch(r"--?[a-z][\w-]*(=.*)?", word)]
    return next((f"no flag {flag}" for flag in flags if flag not in valid_flags), None)


def iter_broken_links(page):
    for token in parse_tokens(page):
        link = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (not target.exists() or (link.fragment and link.fragment not in list_anchors(target))):
            yield link.geturl()


def list_anchors(page):
    titles = [title.content for opening, title in pairwise(parse_tokens(page)) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@for_each_page
def test_every_command_line_uses_existing_commands_and_flags(page):
    assert [(line, problem) for line in iter_command_lines(page) if (problem := find_unknown_name(line))] == []


@for_each_page
def test_every_relative_link_resolves_to_a_file_and_heading(page):
    assert list(iter_broken_links(page)) == []


def test_the_stored_keys_page_is_current():
    assert stored_keys.PAGE.read_text() == stored_keys.render_page(), "run ./dev python -m scripts.stored_keys"


def test_unknown_commands_flags_and_links_are_detected(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`\n`evalfleet rnu` [1](#a-b) [2](#c) ![3](no.png)\n```sh\nA=1 evalfleet run s \\\n --trails 3\n```\n"
        "```\n$ evalfleet diff a b --json\n```\n"
    )
    assert [find_unknown_name(line) for line in iter_command_lines(page)] == [
        "no command rnu",
        "no flag --trails",
        None,
    ]
    assert list(iter_broken_links(page)) == ["#c", "no.png"]


def test_the_walkthrough_script_succeeds(cli, broker):
    script = "".join(token.content for token in parse_tokens(ROOT / "docs/walkthrough.md") if token.type == "fence")
    script, broker_count = re.subn(r"redis://\S+", broker.url, script)
    script = re.sub(r"(?m)^(.*?) +# exits (\d)$", r"code=0; \1 || code=$?; test $code = \2", script)
    assert broker_count == 1
    del cli.env["EVALFLEET_STORE"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = ["bash", "-ec", f"{script}wait"]
    with subprocess.Popen(command, cwd=cli.directory, env=cli.env, start_new_session=True, **streams) as shell:
        try:
            output = shell.communicate(timeout=200)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    print(output)
    assert shell.returncode == 0
    expected_patterns = [
        "1 of 1 task calibrated",
        "0 passed, 9 failed",
        "Hello, visitor",
        "1 of 1 task calibrated",
        "6 verdicts changed",
        "instructions of greet",
        r"1 regression \(greet\)",
    ]
    assert re.search(".*".join(expected_patterns), output, re.DOTALL)
