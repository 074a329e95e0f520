import pickle

import pytest

from evalfleet.settings import Settings
from evalfleet.store import open_store
from evalfleet.workers.runtime.machine import ISOLATION, Requirement, open_machine


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node", Requirement("program", ("node",))),
        ("this or that", Requirement("program", ("this or that",))),
        ("$KEY", Requirement("variable", ("KEY",))),
        ("$KEY or $URL", Requirement("variable", ("KEY", "URL"))),
        (ISOLATION, Requirement("isolation")),
    ],
)
def test_a_requirement_round_trips_through_its_text_form(text, expected):
    assert (Requirement.parse(text), str(expected)) == (expected, text)


def test_an_unpickled_machine_finds_its_missing_requirements(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SET", "1")
    settings = Settings(sandbox="process", scratch=tmp_path)
    satisfied, missing = ["sh", "$TEST_UNSET or $TEST_SET"], ["no-such-program", "$TEST_UNSET", ISOLATION]
    with open_machine(open_store(str(tmp_path / "store")), settings, 1, sandbox_ack=False) as machine:
        machine = pickle.loads(pickle.dumps(machine))
        assert machine.find_missing_requirements([*satisfied, *missing]) == missing
