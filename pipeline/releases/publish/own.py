"""Our own layout: whole releases, each in a folder that is named by its content, so none is ever overwritten."""

from collections.abc import Sequence
from urllib.parse import quote

from msgspec import Struct

from modelkiln_runtime.format.manifest import MEASUREMENTS, NAME, Blob
from pipeline.releases.catalog import FORMAT_VERSION, Listed, own_entry, url_prefix
from pipeline.releases.publish.destination import Upload
from pipeline.releases.publish.publication import Publication


class _Entry(Struct):
    id: str


def lay_out(models: Sequence[Listed], publication: Publication) -> None:
    catalog = publication.catalog("catalog.json", "models", _Entry)
    if (version := catalog.head.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        publication.refusals.append(f"{catalog.name} has format {version}, and this modelkiln writes {FORMAT_VERSION}")
    for model in models:
        manifest = model.manifest
        files = manifest.on_disk() | {
            name: Blob.of(path) for name in (MEASUREMENTS, NAME) if (path := model.folder / name).exists()
        }
        folder = f"{manifest.model}/{files[NAME].sha256[:16]}"
        publication.uploads += [Upload(f"{folder}/{name}", blob, model.folder / name) for name, blob in files.items()]
        url = url_prefix(publication.base_url) + quote(folder)
        measured = f"{url}/{MEASUREMENTS}" if MEASUREMENTS in files else None
        catalog.put(own_entry(model, url) | {"measurements_url": measured})
    if models:
        target = models[0].manifest.target
        if (other := catalog.head.get("target", target)) != target:
            publication.refusals.append(f"{catalog.name} is of the target {other}: give {target} a folder of its own")
        catalog.head |= {"format_version": FORMAT_VERSION, "target": target}
