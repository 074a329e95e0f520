"""Resolving `USER[:GROUP]` against an image's /etc/passwd and /etc/group, as Docker does."""

from typing import NamedTuple

from evalfleet.errors import HarnessError
from evalfleet.images.user_namespace import ID_COUNT


class ImageUser(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    home: str | None
    """None if /etc/passwd does not list the user."""


def resolve_user(specification: str, passwd: str, group: str) -> ImageUser:
    """`passwd` and `group` are the contents of those files. Raise `HarnessError` for a name that they lack."""
    user_name, _, group_name = (specification or "0").partition(":")
    accounts = [fields for fields in _parse_table(passwd, 6) if _is_id(fields[3])]
    groups = _parse_table(group, 4)
    account = _find_row(accounts, user_name)
    uid = int(account[2]) if account else _parse_id(user_name, "user", "/etc/passwd")
    if group_name:
        row = _find_row(groups, group_name)
        gid, memberships = int(row[2]) if row else _parse_id(group_name, "group", "/etc/group"), []
    else:
        gid = int(account[3]) if account else 0
        memberships = [int(row[2]) for row in groups if account and account[0] in row[3].split(",")]
    if max(uid, gid) >= ID_COUNT:
        raise HarnessError(f"the user '{specification}' has the id {max(uid, gid)}; the maximum is {ID_COUNT - 1}")
    home = account[5] if account and account[5].startswith("/") else "/root" if uid == 0 else None
    return ImageUser(uid, gid, sorted({gid, *(number for number in memberships if number < ID_COUNT)}), home)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 10


def _parse_table(text: str, field_count: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in text.split("\n"))
    return [fields for fields in rows if len(fields) >= field_count and _is_id(fields[2])]


def _find_row(rows: list[list[str]], name: str) -> list[str] | None:
    return next((row for row in rows if (int(row[2]) == int(name) if _is_id(name) else row[0] == name)), None)


def _parse_id(name: str, kind: str, path: str) -> int:
    if name == "root":
        return 0
    if not _is_id(name):
        raise HarnessError(f"the image's {path} has no {kind} '{name}'")
    return int(name)
