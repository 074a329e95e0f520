import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.images.reference import apply_mirror, parse_mirrors, parse_reference

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("python:3.15-slim", "docker.io/library/python:3.15-slim"),
        ("index.docker.io/ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("swebench/sweb.eval.x86_64.a_1776_b-1", "docker.io/swebench/sweb.eval.x86_64.a_1776_b-1:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("[::1]:5000/a/b/c:V1", "[::1]:5000/a/b/c:V1"),
        (f"ghcr.io/a/b:1@{DIGEST}", f"ghcr.io/a/b@{DIGEST}"),
    ],
)
def test_references_are_normalized(text, expected):
    assert str(parse_reference(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "Ubuntu", "a:", "a b", "a\n", "a/../b", "https://a.b/c", "a@sha256:12", "a@", "é"]
)
def test_invalid_references_are_rejected(text):
    with pytest.raises(ValueError, match="is not an image reference"):
        parse_reference(text)


@given(st.text("ab1./:-_@A", max_size=12))
def test_normalization_is_idempotent(text):
    try:
        reference = parse_reference(text)
    except ValueError:
        return
    assert parse_reference(str(reference)) == reference


def test_mirrors_replace_only_their_registry():
    mirrors = parse_mirrors("http://127.0.0.1:5000/, ghcr.io=cache.example.com/ghcr")
    mirrored = [str(apply_mirror(parse_reference(text), mirrors)) for text in ("ubuntu", "ghcr.io/a/b", "quay.io/a")]
    assert mirrored == ["127.0.0.1:5000/library/ubuntu:latest", "cache.example.com/ghcr/a/b:latest", "quay.io/a:latest"]
    with pytest.raises(ValueError, match="expected"):
        parse_mirrors("user:password@cache.example.com")
