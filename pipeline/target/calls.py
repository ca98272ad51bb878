"""Runs a query, which is work outside any step, in a child process, and returns its answer."""

import tempfile
from typing import TypeVar, cast, get_args

from modelkiln_runtime.format import records
from pipeline.target.fork_servers import ForkServers, Listener
from stages.protocol.launch import Launch
from stages.protocol.messages import Request
from stages.protocol.params import Query

T = TypeVar("T")


def call(
    servers: ForkServers,
    launch: Launch,
    query: Query[T],
    timeout_s: float = 3600,
    cache: str | None = None,
    listen: Listener = lambda update: None,
) -> T:
    """With no `cache`, nothing that the call stores is kept."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
        reply = servers.run(launch, Request.of(query, {}, folder, cache or folder, f"{folder}/log"), timeout_s, listen)
    return answer_of(query, reply.value)


def answer_of(query: Query[T], answer: object) -> T:
    """Decodes the JSON of an answer into the type that the query promises."""
    (kind,) = get_args(vars(type(query))["__orig_bases__"][0])
    return cast(T, records.decode(kind, answer))
