from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.images.dockerfile import Dockerfile
from tests.support.images import ARCHITECTURE

MULTI_STAGE = """\
# syntax=docker/dockerfile:1
ARG VERSION="3.15" REGISTRY
ARG BASE=${REGISTRY:-ghcr.io}/python:$VERSION
from --platform=$BUILDPLATFORM ${BASE} as Build
ARG VERSION=ignored
RUN python <<EOF && cat <<-'END'
from os import path
EOF
\tFROM inside
\tEND
RUN echo $((1 << 2)) "<<build" \\
# a comment
    from continued
FROM \\

    ubuntu:$VERSION-$TARGETARCH
COPY --from=build /a /a
COPY --from=0 /a /a
COPY --chown=1 --from=uv:latest /uv /bin/
RUN --mount=type=bind,from=tools,target=/t --mount=type=cache,target=/c true
FROM build
FROM scratch
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_external_images_are_listed(encoding, newline):
    names = Dockerfile(MULTI_STAGE.replace("\n", newline).encode(encoding)).image_names
    assert names == ["ghcr.io/python:3.15", f"ubuntu:3.15-{ARCHITECTURE}", "uv:latest", "tools"]


def test_the_escape_directive_changes_the_continuation():
    assert Dockerfile(b"# escape=`\nFROM `\n a\nRUN dir c:\\\nFROM b").image_names == ["a", "b"]


def test_each_stage_gets_its_location_and_the_arguments():
    dockerfile = Dockerfile(b"ARG X=a\nFROM \\\n $X AS a\nRUN cat <<E\nFROM x\nE\nFROM a\nCOPY --from=a . .")
    assert dockerfile.rewrite_stages({"a": "dir:/0"}, ["A", "B"]) == (
        b"ARG X=a\nFROM dir:/0 AS a\nARG A B\nRUN cat <<E\nFROM x\nE\nFROM a\nARG A B\nCOPY --from=a . ."
    )
    assert not dockerfile.copied_names


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no FROM"), ("\nFROM $UNSET", "line 2: FROM names no"), ("FROM --platform=linux/s390x a", "linux/s390x")],
)
def test_unusable_files_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        Dockerfile(text.encode())


@given(st.lists(st.sampled_from(["FROM", "RUN", "ARG", "--from=", "<<", *"a \n\\\"'$#{}=-"]), max_size=30).map("".join))
def test_any_text_is_parsed_or_rejected(text):
    with suppress(ValueError):
        dockerfile = Dockerfile(f"FROM base\n{text}".encode())
        assert dockerfile.image_names[0] == "base"
        rewritten = dockerfile.rewrite_stages(dict.fromkeys(dockerfile.image_names, "local"), ["NAME"])
        assert set(Dockerfile(rewritten).image_names) == {"local", *dockerfile.copied_names}
