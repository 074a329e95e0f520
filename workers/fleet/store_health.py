"""A worker's last store write error, shared by all of its processes."""

from contextlib import suppress

from evalfleet.errors import StoreError, mask_passwords
from evalfleet.records.base import Record
from evalfleet.store import Store, layout
from evalfleet.workers.runtime.machine import Machine

_MAX_MESSAGE_BYTES = 2000


class StoreHealth:
    """Backed by a preallocated file that is overwritten in place, because the disk may fill up too."""

    def __init__(self, machine: Machine) -> None:
        self._path = machine.cache.root / "store-error"
        with suppress(OSError), self._path.open("ab") as file:
            file.write(bytes(max(0, _MAX_MESSAGE_BYTES - file.tell())))

    def get_error(self) -> str | None:
        with suppress(OSError):
            return self._path.read_bytes().rstrip(b"\0").decode(errors="ignore") or None
        return None

    def set_error(self, error: Exception | None) -> None:
        message = mask_passwords(str(error)).encode(errors="replace") if error else b""
        with suppress(OSError), self._path.open("r+b") as file:  # a full disk already stops the worker's jobs
            file.write(message[:_MAX_MESSAGE_BYTES].ljust(_MAX_MESSAGE_BYTES, b"\0"))


def probe_store(store: Store) -> StoreError | None:
    """Make one small write. Return its error, or None if the store accepted it."""
    try:
        store.put(layout.WRITE_PROBE, Record().encode())
    except StoreError as error:
        return error
    return None
