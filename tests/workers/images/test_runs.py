import pytest

from evalfleet.images.user_namespace import remove_mapped_path
from scripts.tools import ensure_conda_bin
from tests.support.images import create_shell_layer

SUITE = {
    "built/task.yaml": """
        prompt: Write the answer.
        dockerfile: environment/Dockerfile
        graders: [{type: command, run: '[ "$(cat /built answer)" = yesyes ]'}]
    """,
    "built/environment/Dockerfile": "FROM fleet-base\nRUN sleep 1.5; printf yes >/built",
    "built/solutions/reference.sh": "printf yes >answer",
}


@pytest.fixture
def image_cli(cli, image_registry, tmp_path):
    image_registry.push_image("library/fleet-base:latest", [create_shell_layer()])
    cli.add_to_path(ensure_conda_bin("buildah"))
    cli.env |= {"EVALFLEET_REGISTRY_MIRROR": image_registry.address, "EVALFLEET_SCRATCH": str(tmp_path / "scratch/a")}
    yield cli
    cli.close()
    remove_mapped_path(tmp_path / "scratch")


@pytest.mark.long
def test_a_local_run_prints_its_build_and_the_next_reuses_it(image_cli):
    arguments = "run", image_cli.suite(SUITE), "--agent", "reference", "--trials", "2"
    assert "Building built/environment/Dockerfile" in image_cli(*arguments).err
    builds = {path: path.read_bytes() for path in image_cli.directory.glob("store/images/*.json")}
    assert "Building" not in image_cli(*arguments).err
    assert len(builds) == 1 and all(path.read_bytes() == data for path, data in builds.items())


def test_two_workers_with_their_own_disks_build_once(image_cli, fleet, tmp_path):
    for name in "ab":
        fleet.worker("--slots", "1", env={"EVALFLEET_SCRATCH": str(tmp_path / "scratch" / name)})
    result = fleet("run", fleet.suite(SUITE), "--agent", "reference", "--trials", "4")
    assert result.err.count("Building built/environment/Dockerfile\n") == 1
    assert [grade["status"] for grade in fleet.grades().values()] == ["pass"] * 4
    assert all(list(tmp_path.glob(f"scratch/{name}/sbx-*/l-*/*/content/built")) for name in "ab")
