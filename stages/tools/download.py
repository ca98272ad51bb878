"""Downloads one small file that has no pinned hash, such as a fork's catalog."""

from stages.fetch.mirrors import RetryPolicy, try_mirrors
from stages.fetch.transfer import extend
from stages.protocol.messages import Context
from stages.protocol.tools import Download


def run(params: Download, context: Context) -> None:
    policy = RetryPolicy()

    def afresh(url: str) -> None:
        params.file.path.write_bytes(b"")
        extend(url, params.file.path, params.most_bytes, policy.timeout_s)

    try_mirrors([params.url], policy, afresh)
