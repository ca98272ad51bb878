"""What a command prints with --json."""

from typing import Any

import msgspec

FORMAT_VERSION = 1


def print_json(**content: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode({"version": FORMAT_VERSION, **content})).decode())
