"""A downloader for each published layout, written from its fork's rules. None uses any code of modelkiln's.

Each takes the URL of a served folder, and returns the bytes of each model that it would offer, by id. A `file://`
URL spares the server.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urljoin
from urllib.request import ProxyHandler, build_opener

MIB = 1 << 20


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def get(url):
    if url.startswith("file:///"):
        return Path(unquote(url.removeprefix("file://"))).read_bytes()
    assert url.startswith("http://127.0.0.1:"), url
    with build_opener(ProxyHandler({})).open(url) as response:
        body = response.read()
    assert len(body) <= 100 * MIB, "a git host would have refused this file"
    return body


def _get_if_there(url):
    try:
        return get(url)
    except (HTTPError, FileNotFoundError):
        return None


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


def _chunks(url, count):
    return [get(f"{url}.chunk{number:02}of{count:02}") for number in range(1, count + 1)]


def starpilot_v26(base, revision, accelerator=None):
    catalog = json.loads(get(f"{base}/manifests/model_names_v26.json"))
    abi, found = "tinygrad_single_v1_arena", {}
    assert (catalog["generation"], catalog["compiler_revision"], catalog["artifact_abi"]) == ("v26", revision, abi)
    assert len({row["id"] for row in catalog["models"]}) == len(catalog["models"])
    for row in catalog["models"]:
        assert re.fullmatch("[a-z0-9][a-z0-9_-]{0,63}", row["id"]) and 0 < len(row["name"].strip()) <= 128
        assert row["version"] in [f"v{number}" for number in range(8, 17)]
        assert all(isinstance(row.get(key, ""), str) for key in ("series", "released"))
        assert all(isinstance(row.get(key, True), bool) for key in ("uses_external_gpu", "community_favorite"))
        variants = row.get("accelerator_artifacts", {})
        for name, variant in variants.items():
            assert (name, row["model_lab_eligible"], row.get("uses_external_gpu", False)) == ("amd", True, False)
            assert (variant["execution_device"], variant["compiler_revision"]) == ("AMD", revision)
        file = variants.get(accelerator, {}) if accelerator else [row, *row.get("runtime_artifacts", [])][-1]
        if "artifact_sha256" in file:
            assert file["artifact_format"] == abi
            url = f"{base}/models/v26/{row['id']}/{row['id']}_driving_{'amd_' if accelerator else ''}tinygrad.pkl"
            pieces = _chunks(url, file["artifact_chunk_count"]) or [get(url)]
            assert all(pieces) and all(len(piece) <= 45 * MIB for piece in pieces if len(pieces) > 1)
            found[row["id"]] = data = b"".join(pieces)
            assert (len(data), _sha256(data)) == (file["artifact_size"], file["artifact_sha256"]), "checksum"
    return found


def starpilot_v25(base, accelerator=None, is_bucket=False):
    """The fork tells a Hugging Face bucket from any other host by its URL."""
    catalogs, files = ("manifests", "models") if is_bucket else ("Models", "Models")
    rows = json.loads(get(f"{base}/{catalogs}/model_names_v25.json"))["models"]
    rows = [row for row in rows if (row.get("artifact_format") or "tinygrad_single_v1") == "tinygrad_single_v1"]
    for key in ("id", "name", "version"):  # the fork stores each column as one text, and drops empty cells
        assert len([cell for cell in ",".join(row[key] or "" for row in rows).split(",") if cell]) == len(rows)
    found = {}
    for row in rows:
        if not (file := row.get("accelerator_artifacts", {}).get(accelerator) if accelerator else row):
            continue
        name = file.get("artifact_filename") or f"{row['id']}_driving_{'chestnut_' if accelerator else ''}tinygrad.pkl"
        url, count = f"{base}/{files}/v25/{row['id']}/{name}", file["artifact_chunk_count"]
        is_chunked = count and _get_if_there(f"{url}.chunkmanifest") == str(count).encode()
        found[row["id"]] = data = b"".join(_chunks(url, count)) if is_chunked else get(url)
        assert (len(data), _sha256(data)) == (file["artifact_size"], file["artifact_sha256"]), "checksum"
    return found


def sunnypilot(base, selector, name="docs/driving_models_v26.json"):
    bundles, found = json.loads(get(f"{base}/{name}"))["bundles"], {}
    assert len({bundle["ref"] for bundle in bundles}) == len({bundle["index"] for bundle in bundles}) == len(bundles)
    for bundle in bundles:
        texts = [bundle[key] for key in ("short_name", "display_name", "environment", "ref", "generation")]
        assert all(isinstance(text, str) for text in (*texts, *bundle["overrides"].values()))
        assert int(bundle["generation"]) and bundle["runner"] == "tinygrad" and isinstance(bundle["is_20hz"], bool)
        if int(bundle["minimum_selector_version"]) == selector:
            ((kind, artifact),) = [(model["type"], model["artifact"]) for model in bundle["models"]]
            url, chunks = artifact["download_uri"]["url"], artifact.get("chunks", [])
            pieces = _chunks(url, len(chunks))
            assert kind == "chunked" and [_sha256(piece) for piece in pieces] == [each["sha256"] for each in chunks]
            found[bundle["short_name"]] = data = b"".join(pieces) or get(url)
            assert _sha256(data) == artifact["download_uri"]["sha256"], "checksum"
    return found


def modelkiln(base, folder):
    """Stores each release in `folder`, and returns their ids."""
    models = json.loads(get(f"{base}/catalog.json"))["models"]
    for model in models:
        urls = {"manifest.json": model["manifest_url"], "measurements.json": model["measurements_url"]}
        for file in model["files"]:
            pieces = [*file["parts"], file["index"]] if file["parts"] else [file]
            urls |= {piece["name"]: piece["url"] for piece in pieces}
        for name, url in urls.items():
            (path := folder / model["id"] / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(get(urljoin(f"{base}/", url)))
    return [model["id"] for model in models]
