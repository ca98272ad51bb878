"""The tokens that servers ask for. Each is bound to one server, and stays in the environment, so no file holds one."""

import os
import re
from urllib.parse import urlsplit

from modelkiln_runtime.errors import KilnError

TOKENS = "MODELKILN_TOKENS"
_PORTS = {"http": 80, "https": 443}
_LOOPBACK = re.compile(r"localhost|::1|127(\.[0-9]+){3}")


def authorization(url: str) -> dict[str, str]:
    """The header for a request to `url`, if a token is set for its very scheme, host and port."""
    found = {}
    for number, entry in enumerate(os.environ.get(TOKENS, "").replace(",", " ").split(), 1):
        if not (match := re.fullmatch(r"(https?://)?([\w.:\[\]-]+)/?=([!-~]*)", entry)):
            raise KilnError(f"{TOKENS} is a list of HOST=TOKEN, and its word {number} is not of that form")
        scheme, host, token = match.groups()
        if token and (server := server_of(url)):  # CI systems pass a secret that is missing as empty text
            is_private = _LOOPBACK.fullmatch(server[1])
            if server == server_of(f"{scheme or (f'{server[0]}://' if is_private else 'https://')}{host}"):
                found = {"Authorization": f"Bearer {token}"}
    return found


def server_of(url: str) -> tuple[str, str, int] | None:
    """Returns the scheme, host and port, or None if `url` is not an HTTP address."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or _PORTS[parts.scheme]
    except (KeyError, ValueError):
        return None
