"""Detecting the credentials that are passed into a sandbox, and masking them in stored data."""

import json
import os
import re
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from io import FileIO
from pathlib import Path
from urllib.parse import quote, unquote

from evalfleet.filesystem.trees import Entry, extract_entries, walk_tree

# A shorter value, such as a local model's `none`, would match unrelated text.
_MIN_VALUE_LENGTH, _MIN_CREDENTIAL_LENGTH, _MIN_NON_WORD_LENGTH = 16, 12, 8
_FORBIDDEN_VARIABLES = ("EVALFLEET_BROKER", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTING_NAME = re.compile(r"(\w*_)?(MODEL|MODEL_ID|MODEL_NAME|PATH|DIR|FILE|HOME|ROOT|REGION|HOST|VERSION)")
_ADDRESS_NAME = re.compile(
    r"\w*(BASE_?URL|API_BASE|ENDPOINT|REGISTRY|REGISTRY_SERVER|INDEX|INDEX_URL|GOPROXY)", re.IGNORECASE
)
_CREDENTIAL_NAME = re.compile(r"(?i)\w*(KEY|TOKEN|SECRET|PASS(WORD|WD|PHRASE)?|CREDENTIALS?|AUTH|_PAT|_PWD)(_?\d+)?")
_KEY_PREFIXES = ("sk-", "ghp_", "gho_", "github_pat_", "glpat-", "xoxb-", "hf_", "AIza", "-----BEGIN")
_URL_LOGIN = re.compile(r"://(?:([^/:@\s]*):)?([^/\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&\s]+)")
_BARE_URL = re.compile(r"https?://[^/\s]+(/[\w.-]{0,15})*")
_GIT_OBJECT = re.compile(r"\.git/(.+/)?objects/[0-9a-f]{2}/[0-9a-f]{38,62}$")
_MAX_GIT_OBJECT_BYTES = 16 << 20


def validate_variable_name(name: str) -> str:
    """Return `name`. Raise `ValueError` unless a worker may pass that variable into a sandbox."""
    if not name.isidentifier():
        raise ValueError("give a variable's name alone; its value is read where the trial runs")
    if name in _FORBIDDEN_VARIABLES:
        raise ValueError(f"{name}: the broker's and the store's credentials never enter a sandbox")
    return name


def find_credentials(variables: Mapping[str, str]) -> dict[str, list[bytes]]:
    """Return, by variable name, the byte strings that are certainly secrets."""
    by_name = {
        name: [os.fsencode(text) for text in _list_credentials(name, value) if len(text) >= _MIN_CREDENTIAL_LENGTH]
        for name, value in variables.items()
    }
    return {name: credentials for name, credentials in by_name.items() if credentials}


def is_credential(name: str, value: str) -> bool:
    return bool(_list_credentials(name, value))


def _is_setting(name: str, value: str) -> bool:
    return bool(_SETTING_NAME.fullmatch(name) or _ADDRESS_NAME.fullmatch(name) or _BARE_URL.fullmatch(value))


def _split_value(value: str) -> list[str]:
    """Return `value`, and each line of a PEM body."""
    return [value.strip(), *(line for line in value.splitlines() if " " not in line and len(line) >= _MIN_VALUE_LENGTH)]


def _list_credentials(name: str, value: str) -> list[str]:
    credentials = [password for _, password in _URL_LOGIN.findall(value)]
    credentials += [text for key, text in _URL_PARAMETER.findall(value) if _CREDENTIAL_NAME.fullmatch(key)]
    credentials += list(map(unquote, credentials))
    if (_CREDENTIAL_NAME.fullmatch(name) or value.startswith(_KEY_PREFIXES)) and not _is_setting(name, value):
        credentials += _split_value(value)
    return list(dict.fromkeys(credentials))


def _is_distinctive(credential: str) -> bool:
    """Return whether `credential` is unlikely to occur in unrelated text."""
    return len(credential) >= (_MIN_CREDENTIAL_LENGTH if credential.isalpha() else _MIN_NON_WORD_LENGTH)


def _list_secrets(name: str, value: str) -> Iterator[str]:
    """Yield the strings to mask: credentials, and any long value that is not evidently a setting."""
    yield from filter(_is_distinctive, _list_credentials(name, value))
    for user, password in _URL_LOGIN.findall(value):
        if user and not _is_distinctive(password):
            yield f"{user}:{password}@"
        yield b64encode(os.fsencode(unquote(f"{user}:{password}" if user else f"{password}:"))).decode()
    candidates = [text for _, text in _URL_PARAMETER.findall(value)]
    candidates += [] if _is_setting(name, value) else _split_value(value)
    yield from (text for text in candidates if len(text) >= _MIN_VALUE_LENGTH)


class Masker:
    """Overwrites each byte of a credential with `*`, so that offsets and lengths in binary files still hold."""

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        self._secrets: dict[bytes, str] = {}
        self.variables: dict[str, str] = {}
        self.matched_names: set[str] = set()
        """The variables whose secrets have been masked so far."""
        self.add(variables or {})

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def add(self, variables: Mapping[str, str]) -> None:
        self.variables |= variables
        for name, value in variables.items():
            for secret in _list_secrets(name, value):
                json_encodings = (json.dumps(secret, ensure_ascii=escaped)[1:-1] for escaped in (True, False))
                encodings = [secret, *json_encodings, secret.lower(), quote(os.fsencode(secret), safe="")]
                self._secrets |= dict.fromkeys(map(os.fsencode, encodings), name)

    def discard(self, name: str) -> None:
        """Stop masking the variable `name`."""
        remaining = {other: value for other, value in self.variables.items() if other != name}
        self._secrets, self.variables = {}, {}
        self.add(remaining)

    def mask_bytes(self, data: bytes) -> bytes:
        if not (present := [secret for secret in self._secrets if secret in data]):
            return data
        masked = bytearray(data)
        for secret in present:
            self.matched_names.add(self._secrets[secret])
            offset = -1
            while (offset := data.find(secret, offset + 1)) >= 0:
                masked[offset : offset + len(secret)] = b"*" * len(secret)
        return bytes(masked)

    @property
    def max_secret_length(self) -> int:
        return max(map(len, self._secrets), default=0)

    def find_incomplete_secret(self, data: bytes) -> int:
        """Return the offset of the longest suffix of `data` that more bytes could complete to a secret."""
        offsets = range(max(0, len(data) - self.max_secret_length + 1), len(data))
        for offset, suffix in ((offset, data[offset:]) for offset in offsets):
            if any(secret.startswith(suffix) and secret != suffix for secret in self._secrets):
                return offset
        return len(data)

    def mask_text(self, text: str) -> str:
        return self.mask_bytes(text.encode(errors="surrogateescape")).decode(errors="surrogateescape") if self else text

    @contextmanager
    def mask_stream(self, sink: Callable[[bytes], object]) -> Iterator[Callable[[bytes], object]]:
        """Yield a writer that masks secrets, even across chunks, before `sink`. It flushes its buffer on exit."""
        if not self:
            yield sink
            return
        max_length = max(map(len, self._secrets))
        tail, buffered_length = b"", 0

        def write(chunk: bytes, max_buffered: int = max_length) -> None:
            nonlocal tail, buffered_length
            window = tail + chunk
            start, buffered_length = len(tail) - buffered_length, min(max_buffered, buffered_length + len(chunk))
            sink(self.mask_bytes(window)[start : len(window) - buffered_length])
            tail = window[-2 * max_length :]

        yield write
        write(b"", max_buffered=0)

    def write_masked_copy(self, entry: Entry, target: Path) -> bool:
        """Write a masked copy of a file entry to `target`, but only if it contains a secret."""
        if not self.has_secret(entry):
            return False
        with target.open("wb") as copy:
            for extent in entry.get_extents():
                copy.seek(extent[0])
                with self.mask_stream(copy.write) as write:
                    for _, chunk in replace(entry, extents=[extent]).read_chunks():
                        write(chunk)
            copy.truncate(entry.size)
        return True

    def mask_entries(self, entries: Sequence[Entry], scratch: Path) -> Iterator[tuple[Entry, bool]]:
        """Yield each entry with its path, link target and content masked, and whether that altered it."""
        used_paths = {entry.path for entry in entries}
        altered: dict[str, Entry] = {}
        for index, entry in enumerate(entries):
            path = self._mask_path(entry.path, altered, used_paths)
            masked, copy = replace(entry, path=path, target=self.mask_text(entry.target)), scratch / str(index)
            masked.xattrs = entry.xattrs and {name: self.mask_bytes(value) for name, value in entry.xattrs.items()}
            has_content = entry.kind == "file" and entry.hard_link not in used_paths
            if first := altered.get(entry.hard_link):
                masked.hard_link, masked.open, masked.size = first.path, first.open, first.size
            elif has_content and (self._copy_git_object(entry, copy) or self.write_masked_copy(entry, copy)):
                masked.open, masked.size = partial(FileIO, copy), copy.stat().st_size
            if masked != entry:
                altered[entry.path] = masked
            yield masked, masked != entry

    def _mask_path(self, path: str, altered: Mapping[str, Entry], used_paths: set[str]) -> str:
        """Return a unique masked `path`. A secret may span components, and two secrets may mask to one name."""
        parent, slash, name = path.rpartition("/")
        masked_name = os.fsdecode(self.mask_bytes(os.fsencode(path))[-len(os.fsencode(name)) :])
        prefix = altered[parent].path + slash if parent in altered else parent + slash
        if masked_name == name:
            return prefix + name
        unique_name, number = masked_name, 1
        while prefix + unique_name in used_paths:
            number += 1
            unique_name = masked_name[: -len(str(number))] + str(number)
        used_paths.add(prefix + unique_name)
        return prefix + unique_name

    def mask_directory(self, root: Path, scratch: Path) -> None:
        """Mask the content of the files under `root`."""
        for entry in walk_tree(root, unlock=True):
            if entry.kind == "file" and self.write_masked_copy(entry, scratch / "copy"):
                parent, _, name = entry.path.rpartition("/")
                extract_entries([replace(entry, path=name, open=partial(FileIO, scratch / "copy"))], root / parent)

    def _copy_git_object(self, entry: Entry, target: Path) -> bool:
        """Mask a loose git object, whose compressed content `git show` would reveal. It keeps its name."""
        if entry.size < _MAX_GIT_OBJECT_BYTES and entry.extents is None and _GIT_OBJECT.search(entry.path):
            with suppress(zlib.error):
                inflater = zlib.decompressobj()
                content = inflater.decompress(entry.read(), _MAX_GIT_OBJECT_BYTES)
                if inflater.eof and (masked := self.mask_bytes(content)) != content:
                    target.write_bytes(zlib.compress(masked))
                    return True
        return False

    def has_secret(self, entry: Entry) -> bool:
        max_length, window = max(map(len, self._secrets), default=1), b""
        for _, chunk in entry.read_chunks():
            window = window[-max_length:] + chunk
            if any(secret in window for secret in self._secrets):
                return True
        return False
