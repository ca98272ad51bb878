"""Every way in which a model is exported for layout_consumer.py, and a function that builds and drives some."""

from tests.support.exporting import consume, echo_entry, shrunk_entry


def openpilot(layout, **options):
    return {"openpilot": {"layout": layout, **options}}


SPTG = {"sunnypilot": {"container": "sptg"}}
# By name: the family, the exports, and the consumer's fork with its arguments.
LAYOUTS = {
    "generic": ("stateful", ["openpilot"], "generic"),
    "generic_big": ("stateful", openpilot("generic", container="oob", big=True), "generic", "oob", "big_"),
    "retargetable": ("stateful", openpilot("generic", retargetable=True), "generic", "arena", "", "retargets"),
    "bare": ("split", openpilot("bare"), "bare"),
    "ring": ("split", openpilot("ring"), "ring"),
    "ring_in_place": ("split", openpilot("ring", in_place=True), "ring", "in place"),
    "warp_history": ("split", openpilot("warp_history"), "warp_history"),
    "supercombo": ("supercombo", openpilot("supercombo"), "supercombo"),
    "iq_3": ("supercombo", {"iq_egpu": {"format": 3}}, "iq"),
    "iq_4": ("stateful", {"iq_egpu": {"format": 4}}, "iq"),
    "iq_5": ("stateful", {"iq_egpu": {"format": 5}}, "iq"),
    "sunny_split": ("split", ["sunnypilot"], "sunnypilot"),
    "sunny_multi": ("multi_policy", ["sunnypilot"], "sunnypilot"),
    "sunny_supercombo": ("supercombo", ["sunnypilot"], "sunnypilot"),
    "sunny_20hz": ("supercombo_20hz", ["sunnypilot"], "sunnypilot"),
    "sunny_run_model": ("supercombo", {"sunnypilot": {"run_model": True}}, "sunnypilot"),
    # For a stateful model sunnypilot has warps of its own, which are openpilot's.
    "sunny_stateful": ("stateful", ["sunnypilot", "openpilot"], "sunnypilot"),
    "sptg_split": ("split", SPTG, "sunnypilot", "sptg"),
    "sptg_supercombo": ("supercombo", SPTG, "sunnypilot", "sptg"),
    "sptg_stateful": ("stateful", SPTG | {"openpilot": {}}, "sunnypilot", "sptg"),
    **{
        f"monitoring_{layout}": ("dmonitoring", openpilot(layout), "monitoring", layout)
        for layout in ("generic", "bare", "ring", "supercombo")
    },
}


def entry_of(kiln, name, realistic=False, **keys):
    """An echo model's features have two sides, as the big model's do. Driver monitoring has no echo model."""
    family, exports, *_ = LAYOUTS[name]
    if family == "dmonitoring":
        return {"onnx": {"synthetic": family}, "cameras": ["768x448"], "exports": exports} | keys
    if realistic:
        return shrunk_entry(kiln, family, exports=exports, **keys)
    return echo_entry(kiln, family, exports, (4,) if family == "stateful" else (2, 2), cameras=["128x64"]) | keys


def error_of(kiln, name, environment, folder=None, target="cpu"):
    """Of the model of that name, as it was built or in another folder."""
    (fork, *options), build = LAYOUTS[name][2:], kiln.build(name, target)
    return consume(environment, fork, folder or build, build / "onnx", *options, script="layout_consumer.py")[0]


def under(tinygrad, kiln, environment):
    """The registry's settings and the consumer's environment, for the tinygrad in that folder."""
    own = {"PYTHONPATH": str(tinygrad), "CACHEDB": str(kiln.folder / "cache.db")}
    return {"targets": {"cpu": {"tinygrad": str(tinygrad)}}}, environment | own
