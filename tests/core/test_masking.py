import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.filesystem.trees import read_entry
from evalfleet.masking import Masker

KEY = "sk-Test-0123456789abcdefs"
LONGER_KEY = f"{KEY}-and-more"


@given(st.lists(st.sampled_from([KEY, LONGER_KEY, KEY[:9], "s", "x", "\n"])), st.lists(st.integers(1, 40), min_size=1))
def test_a_stream_is_masked_across_chunk_boundaries(fragments, sizes):
    text, output = "".join(fragments), bytearray()
    with Masker({"A": KEY, "B": LONGER_KEY}).mask_stream(output.extend) as write:
        offset = 0
        while offset < len(text):
            size = sizes[offset % len(sizes)]
            write(text[offset : offset + size].encode())
            offset += size
    assert output.decode() == text.replace(LONGER_KEY, "*" * len(LONGER_KEY)).replace(KEY, "*" * len(KEY))


def test_a_key_that_spans_two_reads_of_a_file_is_found(tmp_path):
    padding = b"\0" * ((1 << 20) - 5)
    (tmp_path / "log").write_bytes(padding + KEY.encode())
    assert Masker({"A": KEY}).write_masked_copy(read_entry(str(tmp_path / "log"), "log"), tmp_path / "masked")
    assert (tmp_path / "masked").read_bytes() == padding + b"*" * len(KEY)


def test_a_json_escaped_key_is_masked_and_the_json_stays_valid():
    key = 'pass"wörd\\with-0123456789'
    assert set(json.loads(Masker({"A": key}).mask_text(json.dumps({"text": key})))["text"]) == {"*"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("ANYTHING", "0123456789abcdef", "*" * 16),
        ("BUCKET", "0123456789abcde", "0123456789abcde"),
        ("API_KEY", "0123456789abcde", "*" * 15),
        ("API_KEY", "not-set", "not-set"),
        ("PIP_INDEX_URL", "https://me:fourteenletter@example.com", f"https://me:{'*' * 14}@example.com"),
        ("PIP_INDEX_URL", "https://me:p%40ss-1234@example.com", f"https://me:{'*' * 11}@example.com"),
        ("PIP_INDEX_URL", "https://me:pw@example.com", "https://******example.com"),
        ("OPENAI_MODEL", "claude-sonnet-4-5-20250929", "claude-sonnet-4-5-20250929"),
        ("OPENAI_BASE_URL", "https://gateway.example.com/v1", "https://gateway.example.com/v1"),
        ("OPENAI_BASE_URL", "https://me:0123456789abcdef@example.com", f"https://me:{'*' * 16}@example.com"),
        ("HOOK", "https://a.com/0123456789abcdef", "*" * 30),
    ],
)
def test_credentials_are_masked_and_settings_are_not(name, value, expected):
    assert Masker({name: value}).mask_text(value) == expected
