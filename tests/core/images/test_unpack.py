import gzip
import os
import stat
import tarfile
from compression import zstd
from functools import partial

import pytest

from evalfleet.errors import HarnessError, LimitError
from evalfleet.images.unpack import unpack_layer
from evalfleet.images.user_namespace import get_id_map, remove_mapped_path
from tests.support.images import compute_digest, create_layer, describe_layer


@pytest.fixture
def unpack(tmp_path):
    def unpack_data(layer, diff_id=None, max_bytes=1 << 30):
        (tmp_path / "archive").write_bytes(layer)
        unpack_layer(tmp_path / "archive", target, diff_id or describe_layer(layer)[1], max_bytes, lambda: None)
        return target

    target = tmp_path / "layer"
    yield unpack_data
    remove_mapped_path(target)


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, bytes])
def test_metadata_is_preserved_and_owners_are_mapped(unpack, compress):
    attributes = {"SCHILY.xattr.user.note": "kept", "SCHILY.xattr.user.overlay.redirect": "/etc"}
    entries = {
        "./d": {"type": tarfile.DIRTYPE, "mode": 0o1755, "mtime": 1000},
        "d/é" + "x" * 200: {"data": b"1" * 3_000_000, "mode": 0o4755, "uid": 7, "gid": 8, "pax_headers": attributes},
        "implicit/hard": link("d/é" + "x" * 200, tarfile.LNKTYPE),
        "soft": link("/missing"),
        "fifo": {"type": tarfile.FIFOTYPE, "uid": 65536, "gid": 1 << 30},
        "device": {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3},
    }
    root, (uid, gid) = unpack(create_layer(entries, compress)), get_id_map()
    file, directory, fifo = ((root / name).stat() for name in ("implicit/hard", "d", "fifo"))
    assert (file.st_mode, file.st_uid, file.st_gid, file.st_nlink) == (stat.S_IFREG | 0o4755, uid + 7, gid + 8, 2)
    assert (root / "implicit/hard").read_bytes() == b"1" * 3_000_000
    assert os.listxattr(root / "implicit/hard") == ["user.note"]
    assert (directory.st_mode, directory.st_mtime, (root / "implicit").stat().st_uid) == (0o41755, 1000, uid)
    assert (stat.S_ISFIFO(fifo.st_mode), fifo.st_uid, fifo.st_gid) == (True, uid + 65534, gid + 65534)
    assert os.readlink(root / "soft") == "/missing"
    assert not (root / "device").exists()


def test_whiteouts_become_overlay_markers(unpack):
    names = ".wh.gone", "a/.wh..wh..opq", "a/new", ".wh.b", "b/new", "c/new", ".wh.c", "kept", ".wh.kept", "d/.wh..."
    root = unpack(create_layer(dict.fromkeys(names, "")))
    assert (stat.S_ISCHR((root / "gone").stat().st_mode), (root / "gone").stat().st_rdev) == (True, 0)
    assert [path.name for path in sorted(root.iterdir()) if path.is_dir() and os.listxattr(path)] == ["a", "b", "c"]
    assert sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()) == [
        *("a/new", "b/new", "c/new", "kept")
    ]
    assert not os.listxattr(root)


def test_paths_and_symlinks_stay_inside_the_layer(unpack, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    outside.chmod(0o777)
    entries = {"../outside/a": "1", f"{outside}/b": "2", "up": link(".."), "up/outside/c": "3"}
    root = unpack(create_layer(entries | {"absolute": link(outside), "absolute/d": "4"}))
    assert list(outside.iterdir()) == []
    assert sorted(os.listdir(root / "outside")) == ["a", "c"]
    assert sorted(os.listdir(f"{root}{outside}")) == ["b", "d"]


def test_a_hard_link_cannot_name_a_host_file(unpack, tmp_path):
    with pytest.raises(HarnessError, match="cannot create '/stolen'"):
        unpack(create_layer({"stolen": link(tmp_path / "archive", tarfile.LNKTYPE)}))


def test_a_layer_without_members_is_an_empty_directory(unpack):
    assert list(unpack(create_layer({})).iterdir()) == []


@pytest.mark.parametrize(
    "damage",
    [lambda data: gzip.compress(data)[:-30], lambda data: data[:1024] + b"x" * 2048, lambda data: b"BZh" * 999],
)
def test_damaged_archives_are_rejected(unpack, damage):
    layer = damage(create_layer({"a": "1", "b": "2"}, bytes))
    with pytest.raises(HarnessError, match="not a valid tar archive"):
        unpack(layer, compute_digest(layer))


def test_content_must_match_its_diff_id(unpack):
    with pytest.raises(HarnessError, match="does not match"):
        unpack(create_layer({"a": "1"}), compute_digest(b"another layer"))


def test_a_compression_bomb_stops_at_the_limit(unpack, tmp_path):
    with pytest.raises(LimitError):
        unpack(create_layer({"a": {"data": bytes(20 << 20)}}, partial(gzip.compress, compresslevel=1)), None, 2 << 20)
    assert (tmp_path / "layer/a").stat().st_size <= 2 << 20
