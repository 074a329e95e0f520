"""A YAML list of records, or a mapping that holds one. Unlike the other formats, it is loaded whole."""

from collections.abc import Hashable, Iterator
from typing import IO, Any

import yaml

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source, SourceRecord, create_record, to_text
from evalfleet.rows.formats.streams import iter_lines

_MAX_CHARACTERS = 16 << 20


class _TextLoader(yaml.SafeLoader):
    """Reads scalars as text, so that `no`, `007` and `1:30` keep their spelling."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if len(set(keys)) < len(keys):
            raise yaml.MarkedYAMLError(problem="a mapping has a duplicate key", problem_mark=node.start_mark)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def read_yaml_document(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    lines, length = [], 0
    for line in iter_lines(source, stream):
        lines.append(line)
        if (length := length + len(line)) > _MAX_CHARACTERS:
            raise UsageError(f"{source.path} exceeds {_MAX_CHARACTERS >> 20} MiB, the limit for YAML; use JSONL")
    try:
        document = yaml.load("".join(lines), _TextLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source.path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if isinstance(document, dict):
        if "defaultTest" in document:
            raise UsageError(f"{source.path} has `defaultTest`, which is not applied; copy it into each test")
        tables = [key for key, value in document.items() if isinstance(value, list) and value]
        document = document[source.select_table([key for key in tables if isinstance(document[key][0], dict)])]
    for number, value in enumerate(document if isinstance(document, list) else (), 1):
        record = create_record(source, f"item {number}", value)
        try:
            to_text(value).encode()
        except (TypeError, ValueError) as error:  # a tagged value such as !!binary, or an unpaired surrogate
            raise source.create_error(record.location, f"a value is not text: {error}") from None
        yield record
