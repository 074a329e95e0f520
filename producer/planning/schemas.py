"""JSON Schemas of task.yaml, suite.yaml and --config files for editors, generated from the pydantic models."""

import ast
import inspect
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from evalfleet.graders.registry import list_grader_types, load_grader_type
from evalfleet.producer.planning.config_file import build_config_model
from evalfleet.records.task import GraderSpec, Include, SuiteFile, TaskFile

_FILE_MODELS: dict[str, type[BaseModel]] = {"task": TaskFile, "suite": SuiteFile}
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_OBJECT_OR_STRING = {"type": ["object", "string"]}


class _InputSchema(GenerateJsonSchema):
    """Describes the input that validators accept, which is wider than the field types."""

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        # The loader reads every scalar as text, but an editor parses `007` as a number.
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        # These validators accept a string in place of a one-item list, a preset or a guardrail call.
        generated = super().function_before_schema(schema)
        if schema["schema"]["type"] == "model-fields":
            is_file = any(schema["schema"].get("model_name") == model.__name__ for model in _FILE_MODELS.values())
            return generated if is_file else generated | _OBJECT_OR_STRING
        return {"anyOf": [generated["items"] if generated.get("type") == "array" else {"type": "string"}, generated]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        # Editors suggest defaults as values, and a duration in seconds is not valid input.
        generated = super().default_schema(schema)
        if generated.get("default") in (None, "") or isinstance(generated["default"], float):
            generated.pop("default", None)
        return generated

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated, model = super().model_schema(schema), schema["cls"]
        for name, text in _read_field_docstrings(model).items():
            if name in model.model_fields:
                generated["properties"][model.model_fields[name].alias or name]["description"] = text
        return generated

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _ConfigSchema(_InputSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        if schema["cls"] is Include:
            return super().model_schema(schema)
        # A generated model has no source, and lists only the first spelling of each key.
        generated = GenerateJsonSchema.model_schema(self, schema)
        for name, field in schema["cls"].model_fields.items():
            for alias in getattr(field.validation_alias, "choices", ()):
                generated["properties"][alias] = generated["properties"][name]
        return generated


def _read_field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Return docstrings by field. Pydantic's option for this parses source at import, slowing every command."""
    docstrings = {}
    for base in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        for pair in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(base)).body[0])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docstrings[name] = inspect.cleandoc(text)
    return docstrings


def build_config_schema(request_types: Iterable[Any]) -> dict[str, Any]:
    """Return the schema of a file that is the --config of any one of `request_types`."""
    models = [(build_config_model(request_type), "validation") for request_type in request_types]
    refs, combined = models_json_schema(models, schema_generator=_ConfigSchema)  # type: ignore[arg-type]
    return {"$schema": _DIALECT, "title": "evalfleet --config", "anyOf": list(refs.values()), **combined}


def build_file_schema(file: str) -> dict[str, Any]:
    graders = {name: load_grader_type(name) for name in list_grader_types()}
    models = [_FILE_MODELS[file], *graders.values()]
    refs, combined = models_json_schema([(model, "validation") for model in models], schema_generator=_InputSchema)
    definitions = combined["$defs"]

    def get_definition_key(model: type[BaseModel]) -> str:
        return str(refs[model, "validation"]["$ref"]).rpartition("/")[2]

    any_grader = definitions[GraderSpec.__name__]
    any_grader["properties"]["type"] = {"enum": list(graders)}
    any_grader["allOf"] = []
    for name, model in graders.items():
        definitions[get_definition_key(model)]["required"].remove("id")  # it defaults to the type
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        any_grader["allOf"].append({"if": condition, "then": refs[model, "validation"]})
    root = definitions.pop(get_definition_key(_FILE_MODELS[file])) | {"title": f"evalfleet {file}.yaml"}
    return {"$schema": _DIALECT, **root, "$defs": definitions}
