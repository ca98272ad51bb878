"""The catalog formats, by name: one for each fork that has a `catalog.py`, and our own."""

import importlib
from pathlib import Path

from pipeline.releases.publish.own import OwnCatalog
from stages import forks
from stages.forks.catalog_format import CatalogFormat

OWN = "modelkiln"
_FORKS = sorted(file.parent.name for file in Path(forks.__file__).parent.glob("*/catalog.py"))
CATALOG_FORMATS: dict[str, type[CatalogFormat]] = {
    OWN: OwnCatalog,
    **{name: importlib.import_module(f"{forks.__name__}.{name}.catalog").CATALOG for name in _FORKS},
}
