import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.workers.ablation.mentions import MentionEraser

ORIGINAL_PATHS = [
    "AGENTS.md",
    ".claude/skills",
    ".claude/skills/testing",
    ".claude/skills/testing/SKILL.md",
    "notes/a.md",
    "docs/agents.md",
    "README.md",
]
ERASER = MentionEraser({"AGENTS.md", ".claude", "notes"}, ORIGINAL_PATHS, {"docs/agents.md", "README.md"})
WRAPPED_LINE = "This line of the paragraph is long enough to have been wrapped, so it tells you to read"


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("README.md", "Use tabs. See AGENTS.md. Run make.\n", "Use tabs. Run make.\n"),
        ("README.md", "- Read [this](./AGENTS.md#top). Then build.\n- Test.\n", "- Then build.\n- Test.\n"),
        ("README.md", f"Hello. {WRAPPED_LINE}\nAGENTS.md first. Bye.\n", "Hello. Bye.\n"),
        ("README.md", "# A\n\n## Agents\n\nSee _AGENTS.md_.\n\n## Build\n\nmake\n", "# A\n\n## Build\n\nmake\n"),
        ("README.md", "| AGENTS.md | Rules. Many. |\r\n| src | Code |\r\n", "| src | Code |\r\n"),
        ("README.md", "```\nsrc/\nAGENTS.md\nlib/\n```\n", "```\nsrc/\nlib/\n```\n"),
        ("README.md", "Load the testing skill. We like testing.\n", "We like testing.\n"),
        ("README.md", "Take notes. They go in notes/.\n", "Take notes.\n"),
        ("a/CLAUDE.md", "@../AGENTS.md\nuse tabs\n", "use tabs\n"),
        (".cursorrules", "Obey AGENTS.md\nBe kind\n", "Be kind\n"),
        (".gitignore", ".claude/\ndist\n", "dist\n"),
        ("a.py", "x = 1  # see AGENTS.md\r\ny = 2  # kept\n", "x = 1\r\ny = 2  # kept\n"),
        ("a.ts", "f() // AGENTS.md says so\ng('a // AGENTS.md')\n", "f()\ng('a // AGENTS.md')\n"),
        ("opencode.json", '{"instructions": ["AGENTS.md"]}', '{\n  "instructions": []\n}\n'),
        ("a.ts", "// See AGENTS.md\n/* AGENTS.md */\nrun();\n", "run();\n"),
        ("a.ts", "/* Obey AGENTS.md\n always */ f('/* AGENTS.md */');\n", "/* always */ f('/* AGENTS.md */');\n"),
        ("a.ts", "/** Adds.\n * AGENTS.md */\nf(); // don't: `AGENTS.md`\n", "/** Adds.\n*/\nf(); \n"),
        ("a.py", 'def f():\n    """See AGENTS.md."""\n#AGENTS.md\n', 'def f():\n    """"""\n\n'),
        ("a.html", "<p>AGENTS.md</p><!--\n AGENTS.md\n-->\n", "<p>AGENTS.md</p>\n"),
        ("README.md", "请阅读AGENTS.md文件。\n\nSee AGENTS.md--now. And AGENTS\\.md. Bye.\n", "Bye.\n"),
        ("README.md", "```\n├ skills/\n│ └ testing/\n└ src/\n```\n", "```\n└ src/\n```\n"),
        ("README.md", "# A\n\n## Agents\n\nRead these:\n\n- AGENTS.md\n\n## B\n\nb\n", "# A\n\n## B\n\nb\n"),
        (
            "x/SKILL.md",
            '---\nname: x\ndescription: "For routes. Goes with AGENTS.md."\nsee: AGENTS.md\n---\nSee AGENTS.md. Go.\n',
            '---\nname: x\ndescription: "For routes."\nsee: \n---\nGo.\n',
        ),
    ],
)
def test_a_mention_is_erased_and_adjacent_text_is_kept(path, before, after):
    assert ERASER.erase_from_file(path, before.encode()).decode() == after


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("README.md", b"See docs/agents.md, SUBAGENTS.md and AGENTS.mdx.\n\n\n## Empty\n"),
        ("a.ts", b"read('AGENTS.md');\nglob('a /*', 'AGENTS.md', `\n //AGENTS.md */`);\n"),
        ("a.py", b'x = n // len("AGENTS.md")\ny = """Usage:\n"""\nopen("AGENTS.md")\nz = """#AGENTS.md"""\n'),
        ("a.sh", b"ls /*\ncat AGENTS.md\nls */\n"),
        ("README.md", "See 指南/docs/x.md and docs/agents.md, or my-AGENTS.md.\n".encode()),
        ("a.c", b'#include "notes/a.md"\n'),
        ("logo.txt", b"\0\xff AGENTS.md"),
    ],
)
def test_similar_names_and_code_are_unchanged(path, content):
    assert ERASER.erase_from_file(path, content) == content


@given(st.lists(st.sampled_from(["AGENTS.md ", "word ", ". ", "\n", "\r\n", "- ", "# ", "```", "| ", "\udce9 "])))
def test_a_mention_is_erased_in_any_document_layout(pieces):
    data = "".join(pieces).encode(errors="surrogateescape")
    erased = ERASER.erase_from_file("README.md", data)
    assert b"AGENTS.md" not in erased
    assert erased == data or b"AGENTS.md" in data


def test_an_embedded_image_is_not_read_as_a_path():
    image = b"![logo](data:image/png;base64," + b"A/" * 500_000 + b")\n\n"
    assert ERASER.erase_from_file("README.md", image + b"See AGENTS.md.\n") == image
