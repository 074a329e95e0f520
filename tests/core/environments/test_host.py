"""The host environment exposes the installations of programs on PATH, and nothing else under HOME."""

import subprocess
import sys

from scripts.tools import ensure_conda_bin
from tests.support.cli import build_shell_agent_flags, write_files

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "true"}
# Like asdf, it reads its tools and versions from HOME.
ASDF = """
    #!/bin/sh
    read -r tool version < ~/.tool-versions
    exec "${ASDF_DATA_DIR:-$HOME/.asdf}/installs/$tool/$version/bin/$2"
"""


def run_script(cli, script):
    cli("run", cli.suite(TASK), *build_shell_agent_flags(f"exec 2>&1; {script}"))
    (transcript,) = cli.directory.glob("store/runs/*/trials/*/*/transcript.jsonl")
    return transcript.read_text().splitlines()


def test_a_scripts_venv_and_base_python_are_visible_but_the_rest_of_home_is_not(cli):
    home = cli.directory / "home"
    cli.env["PATH"] = (
        f"{ensure_conda_bin('bubblewrap')}:/usr/bin:/bin"  # without the Python that the venvs are made from
    )
    linked, copied = home / ".local/share/pipx/venvs/one", home / "my tools/two"
    for venv, option in (linked, "--symlinks"), (copied, "--copies"):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", option, venv], check=True)
    print_prefix = "import json, sys; print(sys.prefix)"
    files = {
        ".local/share/pipx/venvs/one/bin/linked": f"#!{linked}/bin/python\n{print_prefix}",
        ".local/bin/direct": f"#!{linked}/bin/python -E\n{print_prefix}",
        ".local/bin/quoted": f"#!/bin/sh\n'''exec' '{copied}/bin/python' \"$0\" \"$@\"\n' '''\n{print_prefix}",
        ".local/bin/wrapper": f'#!/bin/sh\nexec {home}/src/tool --config {home}/src/secret "$@"',
        ".local/bin/broken": f"#!{home}/src\n",
        "src/tool": "#!/bin/sh\necho wrapped",
    }
    write_files(home, files | dict.fromkeys(["secret", "src/secret", "my tools/secret", ".local/share/secret"], ""))
    (home / ".local/bin/linked").symlink_to(linked / "bin/linked")
    (home / ".local/bin/loop").symlink_to("loop")
    cli.add_to_path(home / ".local/bin")
    lines = run_script(cli, f"linked; direct; quoted; wrapper; find {home} -name secret")
    assert lines == [str(linked), str(linked), str(copied), "wrapped"]


def test_an_asdf_shim_runs_the_users_default_version(cli):
    files = {f".asdf/installs/lua/{version}/bin/lua": f"#!/bin/sh\necho {version}" for version in ("5.3", "5.4")}
    files |= {".tool-versions": "lua 5.3\n", "bin/asdf": ASDF, ".asdf/shims/lua": "#!/bin/sh\nexec asdf exec lua"}
    home = write_files(cli.directory / "home", files)
    cli.add_to_path(f"{home}/.asdf/shims:{home}/bin")
    assert run_script(cli, "lua") == ["5.3"]


def test_a_mise_shim_runs_the_users_default_version_without_other_config_tables(cli):
    data = ".local/share/mise"
    files = {f"{data}/installs/node/{version}/bin/node": f"#!/bin/sh\necho {version}" for version in ("1.0.0", "2.0.0")}
    files[".config/mise/config.toml"] = '[env]\nA = "secret"\n[tools]\nnode = "1.0.0"\n[vars]\nB = "secret"\n'
    shims = write_files(cli.directory / "home", files) / data / "shims"
    shims.mkdir()
    (shims / "node").symlink_to(ensure_conda_bin("mise=2026.4") / "mise")
    cli.add_to_path(shims)
    assert run_script(cli, "node 2>/dev/null; grep -r secret ~/.config") == ["1.0.0"]
