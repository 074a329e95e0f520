"""Token usage in each model API's own fields. Each parser returns None if the server counted nothing."""

from evalfleet.llm.json_object import JsonObject
from evalfleet.records.evidence import Usage


def split_cached_usage(total_input: int, output: int, cache_read: int, cache_write: int = 0) -> Usage:
    uncached = max(0, total_input - cache_read - cache_write)
    return Usage(input=uncached, output=output, cache_read=cache_read, cache_write=cache_write)


def parse_messages_usage(usage: JsonObject) -> Usage | None:
    parsed = Usage(
        input=usage.get_int("input_tokens"),
        output=usage.get_int("output_tokens"),
        cache_read=usage.get_int("cache_read_input_tokens"),
        cache_write=usage.get_int("cache_creation_input_tokens"),
    )
    return parsed if parsed.total else None


def parse_chat_usage(usage: JsonObject) -> Usage | None:
    return _parse_openai_usage(usage, "prompt_tokens", "completion_tokens")


def parse_responses_usage(usage: JsonObject) -> Usage | None:
    return _parse_openai_usage(usage, "input_tokens", "output_tokens")


def _parse_openai_usage(usage: JsonObject, input_key: str, output_key: str) -> Usage | None:
    total_input, details = usage.get_int(input_key), usage[f"{input_key}_details"]
    # Some servers count reasoning only in the total, and bill it as output.
    output = max(usage.get_int(output_key), usage.get_int("total_tokens") - total_input)
    cached = details.get_int("cached_tokens"), details.get_int("cache_write_tokens")
    return split_cached_usage(total_input, output, *cached) if total_input else None


def parse_gemini_usage(usage: JsonObject) -> Usage | None:
    total_input = usage.get_int("promptTokenCount") + usage.get_int("toolUsePromptTokenCount")
    output = usage.get_int("candidatesTokenCount") + usage.get_int("thoughtsTokenCount")
    return split_cached_usage(total_input, output, usage.get_int("cachedContentTokenCount")) if total_input else None
