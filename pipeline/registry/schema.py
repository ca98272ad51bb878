"""Every key of models.yaml. Where a type has a description, that is the rule which an error quotes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from modelkiln_runtime.format.containers import Container
from modelkiln_runtime.format.families import MAX_FRAME_SKIP

FORMAT_VERSION = 1

Name = Annotated[
    str,
    Meta(
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,63}$(?!\n)",
        description="a name of up to 64 letters, digits and ._+-, starting with a letter or digit",
    ),
]
Text = Annotated[str, Meta(pattern=r"^[^\x00]{1,4000}$", description="text")]
MaybeEmpty = Annotated[str, Meta(pattern=r"^[^\x00]*$", description="text")]
Sha256 = Annotated[str, Meta(pattern=r"^\s*[0-9a-fA-F]{64}\s*$", description="a sha256 of 64 hexadecimal digits")]
Url = Annotated[str, Meta(pattern=r"^[hH][tT][tT][pP][sS]?://\S", description="an http:// or https:// URL")]
Ref = Annotated[str, Meta(pattern=r"^(?!.*\.\.)\w[\w./+-]{0,200}$(?!\n)", description="a commit, tag or branch")]
Repo = Annotated[
    str,
    Meta(
        pattern=r"^([hH][tT][tT][pP][sS]?://\S+|\w[\w.-]*/\w[\w.-]*)$(?!\n)",
        description="a repository's URL, or its owner and name on GitHub, as in commaai/openpilot",
    ),
]
Size = Annotated[
    str,
    Meta(pattern=r"^\s*[0-9]{1,6}\s*[xX\u00d7]\s*[0-9]{1,6}\s*$", description="a width and height, as in 1928x1208"),
]
FrameSkip = Annotated[int, Meta(ge=1, le=MAX_FRAME_SKIP, description=f"a whole number from 1 to {MAX_FRAME_SKIP}")]
Variable = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", description="an environment variable's name")]
Arch = Annotated[str, Meta(pattern=r"^\w[\w .,=+()@/-]*$", description="an architecture, such as native")]
Destination = Annotated[  # a ProxyCommand passes these to a shell, so shell syntax is refused
    str,
    Meta(
        pattern=r"^(?!.*[@/]-)[A-Za-z0-9_:\[][A-Za-z0-9_.:@/%+\[\]-]{0,254}$(?!\n)",
        description="a destination for ssh, such as comma, comma@192.168.1.20 or ssh://comma@car:8022",
    ),
]
Line = Annotated[str, Meta(pattern=r"^[^\x00\n]{1,4000}$(?!\n)", description="a path on the device")]
Count = Annotated[int, Meta(ge=1, le=1 << 40, description="a whole number of 1 or more")]
Positive = Annotated[float, Meta(gt=0, le=1e12, description="a number above 0")]
Error = Annotated[float, Meta(ge=0, le=1e12, description="a number of 0 or more")]
Number = Annotated[float, Meta(ge=-1e30, le=1e30, description="a number")]
Range = Annotated[tuple[Number, Number], Meta(description="the least and the most, as in [0.1, 80]")]
Bounds = Annotated[tuple[int | None, int | None], Meta(description="a start and a stop, as in [0, 990] or [-2, null]")]
Names = Name | Annotated[tuple[Name, ...], Meta(min_length=1, description="a list of one or more names")]
Exports = Name | dict[Name, Any] | tuple[Name | dict[Name, Any], ...]  # each format has a schema of its own


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every mapping in the registry. A key with no value counts as left out."""


class Source(Entry, frozen=True):
    path: Text | None = None
    url: Url | None = None
    ref: Ref | None = None
    repo: Repo | None = None
    mirrors: tuple[Url, ...] = ()
    sha256: Sha256 | None = None
    size: Count | None = None
    external_data: dict[Text, Sha256] = {}


class Onnx(Entry, frozen=True):
    vision: Text | Source | None = None
    policy: Text | Source | None = None
    on_policy: Text | Source | None = None
    off_policy: Text | Source | None = None
    supercombo: Text | Source | None = None
    dmonitoring: Text | Source | None = None
    network: Text | Source | None = None
    ref: Ref | None = None
    repo: Repo | None = None
    sha256: dict[Text, Sha256] = {}  # the components at the `ref`
    folder: Text | None = None
    prefer: Literal["supercombo", "split", "dmonitoring", "big"] | None = None
    synthetic: Text | None = None
    seed: Annotated[int, Meta(ge=0, le=1 << 62, description="a whole number of 0 or more")] | None = None
    size: Literal["small", "full", "huge"] | None = None


class Split(Entry, frozen=True):
    limit_mib: Positive | None = None
    part_mib: Annotated[int, Meta(ge=1, le=99, description="a whole number from 1 to 99")] | None = None
    scheme: Literal["parts", "chunks"] | None = None


class Limits(Entry, frozen=True):
    kernels: Count | None = None
    step_ms: Positive | None = None
    frame_ms: Positive | None = None


class Tolerance(Entry, frozen=True):
    atol: Error | None = None
    rtol: Error | None = None


class Listing(Entry, frozen=True):
    """The facts about a model that a catalog shows and that no build can find out."""

    name: Text | None = None
    series: Text | None = None
    released: Text | None = None
    community_favorite: bool | None = None
    artifact_format: Text | None = None
    generation: Count | None = None  # this and the overrides are sunnypilot's
    overrides: dict[Text, MaybeEmpty] = {}
    extra: dict[Text, Any] = {}  # any other key of the fork's entry; loading gives these values their JSON types


class ModelEntry(Entry, frozen=True):
    onnx: Text | Onnx | None = None  # only a staged model may leave this out
    catalog: Listing = Listing()
    targets: Names | None = None
    on_demand: bool = False
    cameras: Size | tuple[Size, ...] | None = None
    model_size: Size | None = None
    split: Split = Split()
    container: Container = "plain"
    exports: Exports = ()
    exports_only: bool = False
    behavior_version: Text | None = None
    fused: bool = False
    limits: Limits = Limits()
    tolerance: dict[Text, Error | Tolerance | None] = {}  # `atol` and `rtol` for the whole model, and slices by name
    output_slices: dict[Text, Bounds | dict[Text, Bounds]] = {}
    frame_skip: FrameSkip | None = None
    footage: Text | None = None
    input_shapes: dict[Text, tuple[Count, ...]] = {}
    input_ranges: dict[Text, Range] = {}


class Ssh(Entry, frozen=True):
    """The defaults are a comma device's."""

    host: Destination
    python: Line = "/usr/local/venv/bin/python"
    folder: Line = "/data/modelkiln"
    max_gib: Positive = 8


class TargetEntry(Entry, frozen=True):
    extends: Name | None = None
    tinygrad: Text | None = None
    python: Text | None = None
    ssh: Destination | Ssh | None = None
    cross: bool | None = None
    optimize: bool | None = None
    arch: Arch | None = None
    compiler: Text | None = None
    warp_device: Annotated[str, Meta(pattern=r"^[A-Za-z]+(:[0-9]+)?$", description="a device, such as QCOM")] | None = (
        None
    )
    env: dict[Variable, MaybeEmpty | bool | None] = {}


class Cache(Entry, frozen=True):
    remote: Text | None = None
    push: bool = False
    push_footage: bool = False
    max_gib: Positive = 20


class Staged(Entry, frozen=True):
    folder: Text
    prefer: Literal["supercombo", "split"] = "supercombo"
    each: ModelEntry = ModelEntry()


class Catalog(Entry, frozen=True):
    base_url: Url | None = None
    generation: Text | None = None


class Root(Entry, frozen=True):
    version: Count
    target: Names = "cpu"
    cameras: Size | tuple[Size, ...] = ("1928x1208", "1344x760")
    split: Split = Split()
    cache: Cache = Cache()
    timeout_s: Positive = 7200
    targets: dict[Name, TargetEntry] = {}
    footage: Text | None = None
    staged: Text | Staged | None = None
    openpilot_url: Url | None = None
    catalog: Catalog = Catalog()
    defaults: ModelEntry = ModelEntry()
    models: dict[Name, ModelEntry] = {}
