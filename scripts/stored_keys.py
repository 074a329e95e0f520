"""Generate docs/stored-keys.md from the record classes: `./dev python -m scripts.stored_keys`."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from evalfleet.records.cli_log import ShimCall
from evalfleet.records.decisions import RerunLog
from evalfleet.records.evidence import BaseSnapshot, Evidence, Grade, TrialError
from evalfleet.records.model_calls import ModelCall
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Progress, Results

type Schema = dict[str, Any]

PAGE = Path(__file__).resolve().parents[1] / "docs/stored-keys.md"
_RECORD_TYPES = {
    "run.json": Plan,
    "progress.json": Progress,
    "bases/NAME.json": BaseSnapshot,
    "evidence.json": Evidence,
    "grade.json": Grade,
    "error.json": TrialError,
    "model_calls.jsonl": ModelCall,
    "reruns.json": RerunLog,
    "cli.log": ShimCall,
    "trials.jsonl": Outcome,
    "results.json": Results,
}
_INTRODUCTION = """# Stored keys

The keys of the main records in a [store](formats.md). `[]` is an item of an array, and `*` is any key of an object.
`./dev python -m scripts.stored_keys` generates this page from `core/records/`."""


class _DocumentedSchema(GenerateJsonSchema):
    """Uses each field's docstring as its description."""

    def model_schema(self, schema: Any) -> Schema:
        return _add_descriptions(super().model_schema(schema), schema["cls"])

    def dataclass_schema(self, schema: Any) -> Schema:
        return _add_descriptions(super().dataclass_schema(schema), schema["cls"])


def _add_descriptions(schema: Schema, record_type: type) -> Schema:
    for base in (base for base in record_type.__mro__ if base.__module__.startswith("evalfleet.")):
        for pair in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    schema["properties"].get(name, {}).setdefault("description", " ".join(text.split()))
    return schema


def _list_variants(schema: Schema, definitions: Schema) -> list[Schema]:
    if "$ref" in schema:
        return _list_variants(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    options = schema.get("anyOf", schema.get("oneOf", []))
    return [variant for option in options for variant in _list_variants(option, definitions)] or [schema]


def _format_type(schema: Schema, definitions: Schema) -> str:
    names = []
    for variant in _list_variants(schema, definitions):
        if values := [variant["const"]] if "const" in variant else variant.get("enum"):
            names += [f"`{value}`" for value in values]
        elif isinstance(member := variant.get("items", variant.get("additionalProperties")), dict):
            names.append(f"{variant['type']}[{_format_type(member, definitions)}]")
        else:
            names.append(variant.get("format", variant.get("type", "any")))
    return ", ".join(dict.fromkeys(names))


def _iter_rows(schema: Schema, path: str, definitions: Schema) -> Iterator[str]:
    for variant in _list_variants(schema, definitions):
        for key, field in variant.get("properties", {}).items():
            key_path = f"{path}.{key}".lstrip(".")
            yield f"| `{key_path}` | {_format_type(field, definitions)} | {field.get('description', '')} |"
            yield from _iter_rows(field, key_path, definitions)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(variant.get(keyword), dict):
                yield from _iter_rows(variant[keyword], path + suffix, definitions)


def render_page() -> str:
    lines = [_INTRODUCTION]
    for name, record_type in _RECORD_TYPES.items():
        schema = TypeAdapter(record_type).json_schema(mode="serialization", schema_generator=_DocumentedSchema)
        lines += ["", f"## {name}", "", "| Key | Type | Meaning |", "|---|---|---|"]
        lines += dict.fromkeys(_iter_rows(schema, "", schema.get("$defs", {})))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page())
