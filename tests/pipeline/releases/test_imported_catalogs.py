"""A catalog that `add --catalog` brought in is published again with new artifacts, and no other change."""

import json

import pytest

from tests.pipeline.registry.test_importing import ODD, bundle, listed
from tests.support.shipping import KEYS, REVISION, V26, write_supercombo

pytestmark = pytest.mark.slow
OLD_FILE = {"download_uri": {"url": "https://example.org/old", "sha256": "0" * 64}, "file_name": "old.pkl"}
OLD_BUILD = {"is_20hz": True, "runner": "tinygrad", "build_time": "then", "models": [{"artifact": OLD_FILE}]}
STARPILOT = [
    listed("plain", series="A", community_favorite=False, uses_external_gpu=False, artifact_sha256="0" * 64),
    listed("lab", series="B", community_favorite=True, model_lab_eligible=True, **ODD),
]
CATALOGS = {
    "Models/model_names_v25.json": ("starpilot", {"models": STARPILOT}),
    "manifests/model_names_v26.json": (
        "starpilot",
        {
            "generation": "v26",
            "compiler_revision": REVISION,
            "artifact_abi": "tinygrad_single_v1_arena",
            "models": STARPILOT,
        },
    ),
    "docs/driving_models_v26.json": (
        "sunnypilot",
        {
            "tinygrad_ref": "",
            "bundles": [
                bundle("NM", "abc", index=3, **OLD_BUILD, **ODD),
                bundle("NM", "def", index=4, environment="master", **OLD_BUILD),
                bundle("WD40", "123", generation="4", **OLD_BUILD),
            ],
        },
    ),
}


def without_artifacts(entries):
    is_of_file = lambda key: key.startswith("artifact_") or key in ("models", "build_time")  # noqa: E731
    return [{key: value for key, value in entry.items() if not is_of_file(key)} for entry in entries]


@pytest.mark.parametrize("path", CATALOGS)
def test_publishing_it_again_changes_only_the_artifacts(kiln, path):
    form, catalog = CATALOGS[path]
    for name in ("plain", "lab") if form == "starpilot" else ("abc", "def", "wd40"):
        write_supercombo(kiln.folder / f"staged/{name}/supercombo.onnx")
    kiln.registry({}, staged="staged", defaults=KEYS | {"exports": V26 if "generation" in catalog else []})
    kiln.write(f"site/{path}", json.dumps(catalog)).run("add", "--catalog", f"site/{path}", "--format", form)
    kiln.run()
    key = next(reversed(catalog))
    for site in ("site", "empty"):
        kiln.run("publish", site, "--format", form, "--allow", "device,camera", "--base-url", "https://example.org")
        published = json.loads((kiln.folder / site / path).read_text())
        assert published[key] != catalog[key] and published | {key: []} == catalog | {key: []}
        assert without_artifacts(published[key]) == without_artifacts(catalog[key])
