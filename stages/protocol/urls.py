"""Download addresses: their errors, their neighbours, and how to show them without credentials."""

import re
from urllib.parse import quote

# The second form is a password typed with a bare "/", "?" or "#".
_USERINFO = re.compile(r"(?:(?<=//)|^)(?:[^/?#]*|[^/?#:\[]*:(?!//|\d+[/?#]).*)@")


class SourceError(Exception):
    """A fault of one address, in words that follow the address.

    A `passing` fault is worth another try after `wait_s`.
    """

    def __init__(self, complaint: str, passing: bool = False, wait_s: float = 0) -> None:
        super().__init__(complaint)
        self.passing, self.wait_s = passing, wait_s


class Absent(SourceError):
    """The server says that it has no such file."""


def public(url: str) -> str:
    """Returns `url` without the parts that may hold credentials.

    It does not parse, since a malformed URL is shown too.
    """
    return re.split("[?#]", _USERINFO.sub("", url, count=1))[0]


def has_login(url: str) -> bool:
    return bool(_USERINFO.search(url))


def beside(url: str, location: str) -> str:
    """The address of a file in the same folder as `url`, with the same credentials."""
    address, mark, query = url.partition("#")[0].partition("?")
    folder = address.rpartition("/")[0] if address.count("/") > 2 else address
    return f"{folder}/{quote(location)}{mark}{query}"
