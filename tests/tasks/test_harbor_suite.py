from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT

SUITE = ROOT / "tasks/harbor"


def test_each_reference_scores_one_and_noop_zero_on_a_fleet(fleet, image_registry):
    image_registry.push_debian_image("library/debian:13-slim")
    fleet.env["EVALFLEET_REGISTRY_MIRROR"] = image_registry.address
    fleet.add_to_path(ensure_conda_bin("buildah"))
    fleet.worker("--slots", "2")
    fleet("calibrate", SUITE)
    scores = [(trial.split(".")[1], grade["score"]) for trial, grade in fleet.grades().items()]
    assert sorted(scores) == [("noop", 0)] * 4 + [("reference", 1)] * 4
