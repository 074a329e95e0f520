"""Translating owners between an image's ids, which are stored, and this machine's."""

import os
import struct
from dataclasses import replace

from evalfleet.filesystem.trees import Entry, Owner
from evalfleet.images.user_namespace import ID_COUNT, get_id_map

_CAPABILITY = "security.capability"
_ACLS = "system.posix_acl_access", "system.posix_acl_default"
_ACL_HEADER_BYTES, _ACL_ENTRY, _ACL_USER, _ACL_GROUP = 4, struct.Struct("<HHI"), 2, 8
# Revision 3 of a file capability appends the host uid of the root that it applies to.
_REVISION_INDEX, _CAPABILITY_BYTES = 3, 20


def get_host_owner(uid: int, gid: int) -> Owner:
    id_map = get_id_map()
    return id_map.uid + uid % ID_COUNT, id_map.gid + gid % ID_COUNT


def _get_image_owner(uid: int, gid: int) -> Owner:
    id_map = get_id_map()
    uid, gid = uid - id_map.uid, gid - id_map.gid
    return uid if 0 <= uid < ID_COUNT else 0, gid if 0 <= gid < ID_COUNT else 0


def read_ownership(entry: Entry, location: str, status: os.stat_result) -> None:
    """Set the `owner` and `xattrs` of `entry`, in the image's ids, from the file at `location`."""
    entry.owner = _get_image_owner(status.st_uid, status.st_gid)
    names = [] if entry.kind == "link" else sorted(filter(_is_stored, os.listxattr(location)))
    if names:
        entry.xattrs = {name: _translate_xattr(name, os.getxattr(location, name), to_host=False) for name in names}


def map_to_host(entry: Entry) -> Entry:
    owner = entry.owner and get_host_owner(*entry.owner)
    stored = {name: value for name, value in (entry.xattrs or {}).items() if _is_stored(name)}
    xattrs = {name: _translate_xattr(name, value, to_host=True) for name, value in stored.items()}
    return replace(entry, owner=owner, xattrs=xattrs)


def _is_stored(name: str) -> bool:
    return name in (_CAPABILITY, *_ACLS) or (name.startswith("user.") and not name.startswith("user.overlay."))


def _translate_xattr(name: str, value: bytes, *, to_host: bool) -> bytes:
    if name == _CAPABILITY:
        capability = bytearray(value[:_CAPABILITY_BYTES])
        capability[_REVISION_INDEX] = 3 if to_host else 2
        return bytes(capability) + (struct.pack("<I", get_id_map().uid) if to_host else b"")
    if name not in _ACLS:
        return value
    translated = value[:_ACL_HEADER_BYTES]
    for tag, permissions, number in _ACL_ENTRY.iter_unpack(value[_ACL_HEADER_BYTES:]):
        uid, gid = (get_host_owner if to_host else _get_image_owner)(number, number)
        translated += _ACL_ENTRY.pack(tag, permissions, {_ACL_USER: uid, _ACL_GROUP: gid}.get(tag, number))
    return translated
