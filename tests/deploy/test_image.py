"""The worker image's steps, run without a container engine. Requires root and debootstrap."""

import json
import re
import subprocess

import pytest

from scripts.fresh_debian import RELEASE, build_root_command, create_root
from tests.support.cli import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")


def find_instructions(instruction):
    return re.findall(rf"^{instruction} (.*)", DOCKERFILE, re.MULTILINE)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_dockerfile_steps_give_an_unprivileged_user_sandboxed_trials():
    """All stages share one root directory, which already has the checkout in /src."""
    assert RELEASE in find_instructions("FROM")[0]
    (user,), (home,), (entrypoint,) = (
        find_instructions("USER"),
        find_instructions("WORKDIR"),
        find_instructions("ENTRYPOINT"),
    )
    prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs"]
    prefix += ["--bounding-set=-all", "env", "-C", home, f"HOME={home}", *" ".join(find_instructions("ENV")).split()]
    with create_root() as root:
        for step in find_instructions("RUN"):
            subprocess.run(build_root_command(root, *find_instructions("ARG"), "sh", "-c", step), check=True)
        argv = [*json.loads(entrypoint), "run", "/src/tasks/smoke", "--agent", "reference", "--json"]
        assert json.loads(subprocess.check_output(build_root_command(root, *prefix, *argv)))["passed"] == 5
