"""Parsing a YAML file into a model, with errors located by file, line and key."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from evalfleet.errors import UsageError, format_unknown_name_error

KeyPath = Sequence[str | int]
_MAX_VALUES = 200_000
# As in `prompt: Fix bug #12`.
_NUMBER_SIGN = re.compile(r" #\d")


class _TextLoader(yaml.CSafeLoader):
    """Loads scalars as strings for the model to convert, so that `007`, `no` and `1.10` are preserved."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
    }


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            loader = _TextLoader(source := path.read_bytes())
            self._text = source.decode("utf-8-sig", errors="replace")
            self._root = loader.get_single_node()
            self._check_nodes()
            self.data: Any = (self._root and loader.construct_document(self._root)) or {}
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UsageError(
                f"{path}{line}: broken YAML: {error.problem} {error.context or ''}".rstrip()
                + ". Indent with spaces, and quote text that contains ': ' or starts with a symbol."
            ) from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: not UTF-8 text ({str(error).splitlines()[0]}); save it as UTF-8") from None

    def _check_nodes(self) -> None:
        pending = [("", self._root)]
        for _ in range(_MAX_VALUES):
            if not pending:
                return
            name, node = pending.pop()
            if isinstance(node, yaml.ScalarNode):
                self._check_scalar(name, node)
            elif isinstance(node, yaml.SequenceNode):
                pending += [(name, item) for item in node.value]
            elif isinstance(node, yaml.MappingNode):
                seen = set()
                for key, value in node.value:
                    if str(key.value) in seen:
                        line = key.start_mark.line + 1
                        raise UsageError(f"{self.path}:{line}: '{key.value}' is given twice; remove one")
                    seen.add(str(key.value))
                    pending.append((key.value, value))
        raise UsageError(f"{self.path}: has more than {_MAX_VALUES:,} values once its aliases are expanded")

    def _check_scalar(self, key: str, node: yaml.ScalarNode) -> None:
        is_prose = key == "prompt" or " " in node.value  # `timeout: 5m #5 minutes` is a comment
        if not node.tag.endswith((":str", ":null")):
            problem = "a value that starts with ! is a YAML tag; quote it"
        elif "\0" in node.value:
            problem = "a value cannot contain a NUL character; remove it"
        elif not node.style and is_prose and _NUMBER_SIGN.match(self._text, node.end_mark.index):
            problem = "YAML treats the text from # as a comment; quote the text, or put a space after the #"
        else:
            return
        raise UsageError(f"{self.path}:{node.end_mark.line + 1}: {problem}")

    def create_error(self, keys: KeyPath, message: str) -> UsageError:
        """Return an error located at the line of `keys`, or of its nearest existing ancestor."""
        node, line = self._root, 1
        for key in keys:
            if isinstance(node, yaml.MappingNode):
                for name, value in node.value:
                    if name.value == key:
                        node, line = value, name.start_mark.line + 1
                        break
            elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line + 1
        name = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
        return UsageError(f"{self.path}:{line}: {name}{': ' if name else ''}{message}")

    def parse[AnyModel: BaseModel](self, model: type[AnyModel], context: object = None) -> AnyModel:
        try:
            return model.model_validate(self.data, context=context)
        except ValidationError as error:
            raise self.create_error(*explain_validation_error(error, model)) from None


def explain_validation_error(error: ValidationError, model: type[BaseModel]) -> tuple[KeyPath, str]:
    """Return the key path and message of one error, preferring an unknown key, which may explain a missing one."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    keys = [key for key in problem["loc"] if key != "[key]"]
    match problem["type"]:
        case "extra_forbidden":
            return keys, format_unknown_name_error("key", str(keys[-1]), _list_valid_keys(model, keys[:-1]))
        case "missing":
            return keys, "this key is required"
        case "string_type":
            return keys, "expected a string; quote it, or start several lines with |"
        case "list_type":
            return keys, "expected a list: start each item with `- `"
        case "model_type" | "dict_type":
            return keys, "expected lines of `key: value`"
    return keys, problem["msg"].removeprefix("Value error, ")


def _list_valid_keys(model: type[BaseModel], keys: KeyPath) -> list[str]:
    for key in keys:
        if field := model.model_fields.get(str(key)):
            model = _find_nested_model(field.annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _find_nested_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_nested_model, get_args(annotation))), None)
