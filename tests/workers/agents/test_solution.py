import pytest

import evalfleet

PATCH = b"--- a/file\n+++ b/file\n@@ -1 +1 @@\n-old\n+new\n"
TASK = {"t/task.yaml": "prompt: go", "t/repo/file": "old\n", "t/verify.sh": "grep -q new file"}


def test_a_patch_is_a_solution_and_other_files_are_named(api_environment, caplog):
    solutions = {"reference.patch": PATCH.rstrip(), "own.patch": PATCH, "data": "", "notes.diff": PATCH, ".gitkeep": ""}
    solutions["own.sh"] = 'cat "$(dirname "$0")/data"; git apply "${0%.sh}.patch"'
    suite = api_environment.suite(TASK | {f"t/solutions/{name}": text for name, text in solutions.items()})
    run = evalfleet.calibrate_suite(suite)
    assert (run.exit_code, run.results.passed) == (0, 2)
    assert [record.args[0].name for record in caplog.records if record.levelname == "WARNING"] == ["notes.diff"]


@pytest.mark.parametrize("patch", [PATCH.replace(b"-old", b"-other"), b"", PATCH.replace(b"/file", b"/../file")])
@pytest.mark.long
def test_a_patch_that_does_not_apply_is_a_mismatch(api_environment, patch):
    report = evalfleet.calibrate_suite(
        api_environment.suite(TASK | {"t/solutions/reference.patch": patch})
    ).render_report()
    assert report.exit_code == 1
    assert "t (reference): solutions/reference.patch does not apply" in report.terminal


@pytest.mark.parametrize("patch", [PATCH.replace(b"\n", b"\r\n"), PATCH.decode().encode("utf-16")])
def test_a_patch_that_was_saved_in_a_windows_format_is_rejected(api_environment, patch):
    with pytest.raises(evalfleet.UsageError, match=r"reference\.patch"):
        evalfleet.calibrate_suite(api_environment.suite(TASK | {"t/solutions/reference.patch": patch}))
