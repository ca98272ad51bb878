"""The first line of a remote record: its checksum and, with a key, its signature. Both cover the record's name."""

import hashlib
import hmac


class Refused(Exception):
    """The text completes "the remote cache holds ..."."""


DAMAGED = "damaged files"


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(f"{name}\n".encode() + body).hexdigest().encode()


def _signature(checksum: bytes, key: bytes) -> bytes:
    return hmac.new(key, checksum, "sha256").hexdigest().encode()


def seal(name: str, body: bytes, key: bytes | None) -> bytes:
    checksum = _checksum(name, body)
    return b"%s %s\n%s" % (checksum, _signature(checksum, key) if key else b"unsigned", body)


def unseal(name: str, record: bytes, key: bytes | None) -> bytes:
    line, _, body = record.partition(b"\n")
    checksum, _, signature = line.partition(b" ")
    if checksum != _checksum(name, body):
        raise Refused(DAMAGED)
    if key and not hmac.compare_digest(signature, _signature(checksum, key)):
        raise Refused("entries that are not signed with your key")
    return body
