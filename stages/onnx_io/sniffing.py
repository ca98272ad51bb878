"""Recognises, by its first bytes, what often arrives in place of a model."""

import re

HEAD_BYTES = 512

_KINDS = {
    rb"version https://git-lfs": (
        "is a Git LFS pointer, not the file itself: run `git lfs pull`, or use an address that serves LFS content"
    ),
    rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|meta|script|title|!--)": (
        "is an HTML page, not a model: use the address of the raw file, and check whether it needs a login"
    ),
}


def wrong_content(head: bytes) -> str | None:
    """What is wrong with a file that begins with `head`, worded to follow its name."""
    if not head:
        return "is empty"
    for pattern, complaint in _KINDS.items():
        if re.match(rb"(\xef\xbb\xbf)?\s*" + pattern, head[:HEAD_BYTES], re.IGNORECASE):
            return complaint
    return None
