"""A loopback HTTP server that misbehaves on request.

with serve() as server:
    url = server.add("m.onnx", data, Reply(cut=1000), Reply(status=503))  # and from then on it behaves
"""

import gzip
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


@dataclass(frozen=True)
class Reply:
    status: int | None = None  # answer with this alone
    redirect: str | None = None
    body: bytes | None = None  # in place of the file
    cut: int | None = None  # close after this many bytes of the body
    stall: bool = False  # say nothing more: after `cut` bytes, or at once
    ranges: bool = True
    length: bool = True  # send Content-Length
    gzip: bool = False
    headers: dict = field(default_factory=dict)  # beside a `status`
    needs: str | None = None  # this Authorization, or the answer is 401


@dataclass(frozen=True)
class Seen:
    path: str
    query: str
    headers: dict = field(repr=False)
    body: bytes = b""


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.scripts, self.seen = {}, {}, []
        self.closing = threading.Event()

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{quote(name)}"

    def add(self, name, data, *replies, then=None):
        """Serves `data`. The first requests get `replies`, one each, and the rest get `then`."""
        self.files[name], self.scripts[name] = data, [*replies, then or Reply()]
        return self.url(name)

    def ranges(self):
        return [request.headers.get("Range") for request in self.seen]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        name = unquote(address.path[1:])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(name, address.query, dict(self.headers), body))
        script = self.server.scripts.get(name, [Reply(status=404)])
        reply = script.pop(0) if len(script) > 1 else script[0]
        with suppress(ConnectionError):
            if reply.needs and self.headers["Authorization"] != reply.needs:
                self.begin(401, {})
            elif reply.redirect:
                self.begin(302, {"Location": reply.redirect})
            elif reply.status:
                self.begin(reply.status, reply.headers)
            elif not reply.stall or reply.cut is not None:
                self.send_file(self.server.files[name] if reply.body is None else reply.body, reply)
        if reply.stall:
            self.server.closing.wait()

    do_POST = do_GET

    def send_file(self, data, reply):
        status, headers = 200, {}
        if reply.gzip:
            data, headers["Content-Encoding"] = gzip.compress(data), "gzip"
        if reply.ranges and "Range" in self.headers:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            if start >= len(data):
                self.begin(416, {})
                return
            status, headers["Content-Range"] = 206, f"bytes {start}-{len(data) - 1}/{len(data)}"
            data = data[start:]
        if reply.length:
            headers["Content-Length"] = len(data)
        self.begin(status, headers)
        self.wfile.write(data[: reply.cut])

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
