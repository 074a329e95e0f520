"""JSONL: one object on each line."""

import json
from collections.abc import Iterator
from typing import IO

from evalfleet.rows.formats.base import Source, SourceFloat, SourceRecord, build_unique_dict
from evalfleet.rows.formats.streams import iter_lines


def read_json_lines(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    decoder = json.JSONDecoder(parse_float=SourceFloat, object_pairs_hook=build_unique_dict)
    for number, line in enumerate(iter_lines(source, stream), 1):
        if not (line := line.strip()):
            continue
        location = f"line {number}"
        try:
            fields = decoder.decode(line)
            if not isinstance(fields, dict):
                raise ValueError("the value is not an object")
            if "\\ud" in line.lower():
                json.dumps(fields, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise source.create_error(location, "a \\u escape is an unpaired surrogate") from None
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            cause = "the line starts a JSON list" if line[0] == "[" else cause
            raise source.create_error(location, f"{cause}; each line must be one complete JSON object") from None
        yield SourceRecord(location, fields)
