"""A loopback stand-in for Hugging Face, with one repository and one bucket, for the real huggingface_hub to talk to.

Large files reach the Hub through Xet. Its client can keep them in a local folder, so that is what the tokens name.
"""

import base64
import hashlib
import json
import re
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN, NAME = "hf_of_the_tests", "me/models"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.xet = f"http://127.0.0.1:{self.server_port}", f"local://{folder}"
        self.commits = [{}]  # each is the repository's files
        self.bucket = {}  # each file's Xet hash
        self.objects = {}  # the contents that the Hub knows, by sha256 and by Xet hash
        self.seen, self.bytes_moved = [], 0
        self.refusing = {}  # a status for the requests whose path has some word
        self.after_batch = lambda: None

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def from_xet(self, xet_hash):
        import hf_xet

        if xet_hash not in self.objects:
            with tempfile.TemporaryDirectory() as scratch:
                with hf_xet.XetSession().new_file_download_group(endpoint=self.xet) as group:
                    group.start_download_file(hf_xet.XetFileInfo(xet_hash), f"{scratch}/file")
                self.objects[xet_hash] = Path(scratch, "file").read_bytes()
        return self.objects[xet_hash]


def _is_large(path):
    return ".pkl" in path and not path.endswith(".chunkmanifest")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.seen.append(path)
        status = next((status for word, status in hub.refusing.items() if word in path), None)
        if "/resolve/" not in path and "/lfs/" not in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            status = 401
        routes = ((re.fullmatch(pattern, path), answer) for pattern, answer in _ROUTES.items())
        match, answer = next(((match, answer) for match, answer in routes if match), (None, None))
        result = status or (answer(self, hub, *match.groups()) if match else 404)
        status, result = (result, {"error": "refused"}) if isinstance(result, int) else (200, result)
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("Retry-After", "0")
        self.end_headers()
        hub.bytes_moved += len(self.requestline) + len(str(self.headers)) + len(self.body) + len(content) + 150
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass

    def lines(self):
        return [json.loads(line) for line in self.body.splitlines()]

    def repo_info(self, hub):
        return {"id": NAME, "sha": hub.head}

    def repo_paths(self, hub, revision):
        files, found = _at(hub, revision), []
        for path in (path for path in parse_qs(self.body.decode())["paths"] if path in files):
            content = files[path]
            found.append({"type": "file", "path": path, "size": len(content)})
            found[-1]["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
            if _is_large(path):
                found[-1]["lfs"] = {"size": len(content), "oid": hashlib.sha256(content).hexdigest(), "pointerSize": 1}
                found[-1]["oid"] = hashlib.sha1(b"pointer to " + content).hexdigest()
        return found

    def repo_file(self, hub, revision, path):
        return _at(hub, revision).get(path, 404)

    def preupload(self, hub):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if _is_large(path) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def lfs_batch(self, hub):
        objects = json.loads(self.body)["objects"]
        return {"objects": [each | {"actions": {"upload": {"href": f"{hub.url}/lfs/object"}}} for each in objects]}

    def lfs_upload(self, hub):
        hub.objects[hashlib.sha256(self.body).hexdigest()] = self.body
        return {}

    def commit(self, hub):
        (header, *operations), files = self.lines(), dict(hub.commits[-1])
        if header["value"].get("parentCommit", hub.head) != hub.head:
            return 412
        for kind, value in ((each["key"], each["value"]) for each in operations):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else hub.objects[value["oid"]]
                )
        hub.commits.append(files)
        return {"commitUrl": f"{hub.url}/datasets/{NAME}/commit/{hub.head}", "commitOid": hub.head}

    def xet_token(self, hub):
        return {"casUrl": hub.xet, "accessToken": "xet", "exp": 1 << 40}

    def bucket_paths(self, hub):
        return [_in_bucket(hub, path) for path in json.loads(self.body)["paths"] if path in hub.bucket]

    def bucket_tree(self, hub, prefix):
        return [_in_bucket(hub, path) for path in hub.bucket if path.startswith(prefix)]

    def bucket_file(self, hub, path):
        return hub.from_xet(hub.bucket[path]) if path in hub.bucket else 404

    def batch(self, hub):
        for operation in self.lines():
            if operation["type"] == "deleteFile":
                del hub.bucket[operation["path"]]
            else:
                hub.bucket[operation["path"]] = operation["xetHash"]
        hub.after_batch()
        return {"success": True, "failed": []}


def _at(hub, revision):
    return hub.commits[-1 if revision == "main" else int(revision, 16) - 1]


def _in_bucket(hub, path):
    return {"type": "file", "path": path, "size": len(hub.from_xet(hub.bucket[path])), "xetHash": hub.bucket[path]}


_ROUTES = {
    f"/api/datasets/{NAME}": _Handler.repo_info,
    f"/api/datasets/{NAME}/paths-info/(.+)": _Handler.repo_paths,
    f"/api/datasets/{NAME}/preupload/main": _Handler.preupload,
    f"/api/datasets/{NAME}/commit/main": _Handler.commit,
    f"/datasets/{NAME}.git/info/lfs/objects/batch": _Handler.lfs_batch,
    "/lfs/object": _Handler.lfs_upload,
    f"/datasets/{NAME}/resolve/([^/]+)/(.+)": _Handler.repo_file,
    f"/api/buckets/{NAME}/xet-write-token": _Handler.xet_token,
    f"/api/buckets/{NAME}/paths-info": _Handler.bucket_paths,
    f"/api/buckets/{NAME}/tree/(.+)": _Handler.bucket_tree,
    f"/api/buckets/{NAME}/batch": _Handler.batch,
    f"/buckets/{NAME}/resolve/(.+)": _Handler.bucket_file,
}


@contextmanager
def serve_hub(folder, monkeypatch):
    """Points huggingface_hub at the new server and at no other, whether or not it has been imported already."""
    with Hub(folder / "xet") as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(folder / "home"), "NO_PROXY": "127.0.0.1"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "no_proxy": "127.0.0.1"}
        settings |= {"HF_XET_DATA_DEFAULT_CAS_ENDPOINT": hub.url, "HF_XET_TELEMETRY_ENABLED": "0"}
        settings |= dict.fromkeys(("HTTPS_PROXY", "https_proxy"), hub.url)  # so that nothing can leave the machine
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        from huggingface_hub import constants

        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # The repository takes large files by Git LFS, since Xet's local folder cannot find one by its sha256.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
