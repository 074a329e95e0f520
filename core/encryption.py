"""Encrypting the unmasked copy of an evidence file with a key derived from the secrets that it contains.

Only a machine that already has those secrets can read the copy, so masking never changes what a grader sees.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_NONCE_BYTES, _TAG_BYTES, _CHUNK_BYTES = 12, 16, 1 << 20


def derive_key(variables: Mapping[str, str], salt: str) -> bytes:
    """Derive a 256-bit key with scrypt, because a password may be weak enough to guess offline."""
    material = json.dumps({name: value.strip() for name, value in variables.items()}, sort_keys=True).encode()
    return hashlib.scrypt(material, salt=salt.encode(), n=1 << 15, r=8, p=1, maxmem=64 << 20, dklen=32)


def encrypt_file(source: Path, target: Path, key: bytes) -> None:
    """Write the nonce, the AES-GCM tag and the ciphertext."""
    nonce = os.urandom(_NONCE_BYTES)
    encryptor = Cipher(algorithms.AES(key), modes.GCM(nonce)).encryptor()
    with source.open("rb") as plaintext, target.open("wb") as file:
        file.write(nonce + bytes(_TAG_BYTES))
        while chunk := plaintext.read(_CHUNK_BYTES):
            file.write(encryptor.update(chunk))
        file.write(encryptor.finalize())
        file.seek(_NONCE_BYTES)
        file.write(encryptor.tag)


def decrypt_file(source: Path, target: Path, key: bytes) -> bool:
    """Return False, and leave no `target`, if `key` is wrong."""
    with source.open("rb") as file, target.open("wb") as plaintext:
        decryptor = Cipher(algorithms.AES(key), modes.GCM(file.read(_NONCE_BYTES), file.read(_TAG_BYTES))).decryptor()
        while chunk := file.read(_CHUNK_BYTES):
            plaintext.write(decryptor.update(chunk))
    try:
        decryptor.finalize()
    except InvalidTag:
        target.unlink()
        return False
    return True
