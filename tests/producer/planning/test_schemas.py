import json
from functools import cache

import pytest
import yaml
from jsonschema import Draft202012Validator

from evalfleet.producer.planning.schemas import build_file_schema
from tests.support.cli import ROOT


@cache
def get_validator(file):
    return Draft202012Validator(build_file_schema(file))


def list_errors(file, text):
    return [error.message for error in get_validator(file).iter_errors(yaml.safe_load(text))]


@pytest.mark.parametrize("file", ["task", "suite"])
def test_the_checked_in_schema_is_current(file):
    schema, path = get_validator(file).schema, f"docs/{file}.schema.json"
    Draft202012Validator.check_schema(schema)
    assert json.loads((ROOT / path).read_text()) == schema, f"run: ./dev evalfleet schema {file} > {path}"


def test_the_schema_command_prints_the_schema(cli):
    assert cli("schema", "suite").json == get_validator("suite").schema


@pytest.mark.parametrize("file", ["task", "suite"])
def test_every_bundled_suite_validates(file):
    errors = {path: list_errors(file, path.read_text()) for path in (ROOT / "tasks").rglob(f"{file}.yaml")}
    assert errors
    assert {path: messages for path, messages in errors.items() if messages} == {}


def test_short_forms_accepted_by_the_loader_validate():
    task = """
        name: 007
        tags: one
        timeout: 5m
        env: {PORT: 8080, DEBUG: true}
        include: [{from: ../dist, as: framework}]
        graders:
          - {type: pattern, files: "src/**", regex: x, ignore: comments}
          - {type: dev-loop, preset: gofastr}
          - {type: guardrails, preset: hono}
          - {id: done, type: http, gating: false}
    """
    assert list_errors("task", task) == []


@pytest.mark.parametrize(
    ("file", "text", "fragment"),
    [
        ("task", "promt: x", "promt"),
        ("task", "timeout: 90", "90"),
        ("task", "graders: [{type: comand}]", "comand"),
        ("task", "graders: [{type: command}]", "'run' is a required"),
        ("task", "graders: [{type: command, run: x, regex: y}]", "regex"),
        ("suite", "defaults: {graders: [{type: absent, path: x}]}", "'path' was unexpected"),
        ("suite", "ablations: {a: {delete: x}}", "delete"),
    ],
)
def test_an_invalid_document_gives_one_error_naming_the_cause(file, text, fragment):
    (message,) = list_errors(file, text)
    assert fragment in message


def test_guardrail_preset_rules_validate_as_task_graders():
    presets = [yaml.safe_load(path.read_text()) for path in (ROOT / "graders/presets/guardrails").glob("*.yaml")]
    assert presets
    graders = [{"type": "guardrails", "rules": preset["rules"]} for preset in presets]
    assert list_errors("task", json.dumps({"graders": graders})) == []
