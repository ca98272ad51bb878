"""The commands that write or describe models.yaml: init, add and schema."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from modelkiln import OVERRIDDEN
from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.files import locked, write_durably
from modelkiln_runtime.format.families import COMPONENTS
from pipeline.cache.local import default_folder
from pipeline.commands.parser import JSON, CommandArgument, Options, UsageError, command
from pipeline.plan import source_files
from pipeline.plan.paths import REGISTRY_LOCK
from pipeline.registry import formats, refs, schema, staging
from pipeline.registry.checking import require
from pipeline.registry.editing import with_model
from pipeline.registry.exports import options_of
from pipeline.registry.load import NAME, Registry, load
from pipeline.registry.targets import BUILT_IN
from pipeline.target import environment
from pipeline.target.calls import call
from pipeline.target.fork_servers import ForkServers
from pipeline.target.target import Target
from stages.protocol.messages import Note, Update
from stages.protocol.synthetic import FAMILIES
from stages.protocol.tokens import TOKENS
from stages.protocol.tools import Pin
from stages.protocol.urls import public

_FILES = {
    NAME: """\
version: 1
target: cpu
cameras: [1928x1208, 1344x760]

models:
  demo:                                # a real interface with made-up weights
    onnx: {synthetic: split, seed: 1}

  # mine:
  #   onnx: staged/mine                # a folder with driving_vision.onnx and driving_policy.onnx
""",
    "dodo.py": """\
from modelkiln import hand_over

hand_over()  # `doit` is now the same program as `modelkiln`

# Your own doit tasks may follow, and may depend on modelkiln's:
#
# def task_upload():
#     return {"actions": ["scp -r artifacts/cpu/release/demo comma:/data/models/"], "task_dep": ["release:demo"]}
""",
    "doit.cfg": "[COMMAND]\n" + "".join(f"{name} = modelkiln.overrides:{name}\n" for name in OVERRIDDEN),
    "artifacts/.gitignore": "*\n",
}


@command()
def init(options: Options) -> int:
    if Path(NAME).exists():
        raise KilnError(f"there is a {NAME} here already: edit it, or run `modelkiln` to build it")
    for name, text in _FILES.items():
        if not (path := Path(name)).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            print(f"wrote {name}")
    print("run `modelkiln` to build the demo model")
    return 0


Sources = dict[str, dict[str, Any]]  # by component, as the registry spells them


@command(
    CommandArgument("name", help="the model's id"),
    CommandArgument("folder", nargs="?", type=Path, help="a folder of ONNX files, or one file"),
    CommandArgument("--ref", help="a commit or tag of openpilot"),
    CommandArgument(
        "--url", action="extend", nargs="+", metavar="[COMPONENT=]URL", help="by default, its name tells the component"
    ),
    CommandArgument(
        "--prefer",
        choices=(*staging.KINDS, staging.BIG),
        help="the model to take from a ref or folder with several; big is the eGPU's",
    ),
)
def add(options: Options) -> int:
    if sum(given is not None for given in (options.folder, options.ref, options.url)) != 1:
        raise UsageError("give exactly one of a folder, --ref and --url")
    if options.prefer and options.url:
        raise UsageError("--prefer goes only with a folder or --ref")
    registry = _with_room_for(require(options.name, schema.Name, "a model's id"))
    if options.folder:
        sources = _from_disk(options.folder, options.prefer)
    else:
        sources = _from_urls(registry, options.url) if options.url else _from_ref(registry, options.ref, options.prefer)
    if lacking := staging.lacking(sources):
        raise KilnError(f"found only {' and '.join(sources)}, and a split model also needs its {lacking}")
    _append(options.name, sources)
    for component, source in sources.items():
        print(f"pinned {component}: {source['sha256']}" + (f" ({source['path']})" if "path" in source else ""))
    print(f"added {options.name} to {NAME}: build it with `modelkiln release:{options.name}`")
    return 0


def _with_room_for(name: str) -> Registry:
    registry = load(Path.cwd())
    if taken := next((other for other in registry.settings.models if other.lower() == name.lower()), None):
        raise KilnError(f"{NAME} has a model {taken} already: choose another id, or remove that entry")
    return registry


def _append(name: str, sources: Sources) -> None:
    with locked(REGISTRY_LOCK):
        _with_room_for(name)  # the file may have been edited during a long download
        content, real = with_model(Path.cwd() / NAME, name, {"onnx": sources}), os.path.realpath(NAME)
        if not os.access(real, os.W_OK):
            raise KilnError(f"{NAME} is read-only: make it writable")
        mode = os.stat(real).st_mode
        write_durably(real, content)
        os.chmod(real, mode)


def _from_disk(place: Path, prefer: str | None) -> Sources:
    if not place.is_dir() and place.suffix.lower() == ".onnx":
        files = {staging.component_of(place) or "network": place}
    else:
        files = staging.in_folder(place, str(place), prefer)
    return {
        component: {"path": _portable(file), "sha256": source_files.model_sha256(file)}
        for component, file in files.items()
    }


def _portable(file: Path) -> str:
    """Makes a path under the registry's folder relative, so that the entry also works in another checkout."""
    return str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file)


def _from_urls(registry: Registry, words: list[str]) -> Sources:
    urls: dict[str, str] = {}
    for word in words:
        component, _, url = word.partition("=")
        if component not in COMPONENTS:
            component, url = staging.component_of(Path(unquote(public(word)))) or "network", word
        if not url.lower().startswith(("http://", "https://")):
            raise KilnError(f"{public(url)} is not an http:// or https:// URL: name a local folder without --url")
        if component in urls or (component == "network" and len(words) > 1):
            raise KilnError(f"cannot tell which component {public(url)} is: say so, as in --url policy=URL")
        urls[component] = url
    return {component: {"url": urls[component], **pin} for component, pin in _pin(registry, Pin(urls)).items()}


def _from_ref(registry: Registry, ref: str, prefer: str | None) -> Sources:
    require(ref, schema.Ref, "--ref")
    base = registry.settings.openpilot_url
    kinds = [prefer] if prefer in staging.KINDS else [kind for kind in staging.KINDS if kind != "dmonitoring"]
    search = [
        {name: refs.candidates(base, ref, name, is_big) for name in staging.KINDS[kind]}
        for is_big in ((True,) if prefer == staging.BIG else (False, True))
        for kind in kinds
    ]
    if not (pins := _pin(registry, Pin(search=tuple(search)))):
        example = public(next(iter(search[0].values()))[0])
        raise KilnError(
            f"found no {' or '.join(kinds)} model at the ref {ref}, such as {example}: "
            f"check the ref, and for a private repository {TOKENS}"
        )
    return {component: {"ref": ref, **pin} for component, pin in pins.items()}


def _pin(registry: Registry, query: Pin) -> Sources:
    def listen(update: Update) -> None:
        if isinstance(update, Note):
            print(f"note: {update.text}", file=sys.stderr, flush=True)

    launch = environment.launch(Target.of(registry, registry.target_names()[0]), own_python=True)
    with contextlib.closing(ForkServers()) as servers:
        pins = call(servers, launch, query, registry.settings.timeout_s, str(default_folder()), listen)
    return {component: {key: value for key, value in vars(pin).items() if value} for component, pin in pins.items()}


@command(JSON)
def print_schema(options: Options) -> int:
    names = formats.names()
    (_, *schemas), definitions = msgspec.json.schema_components([schema.Root, *map(options_of, names)])
    with_options = {"type": "object", "properties": dict(zip(names, schemas, strict=True)), "required": []}
    export = [{"enum": names}, with_options | {"additionalProperties": False}]
    exports = {"anyOf": [*export, {"type": "array", "items": {"anyOf": export}}]}
    definitions[schema.ModelEntry.__name__]["properties"]["exports"] = exports
    definitions = _loosened(definitions)
    root = definitions.pop(schema.Root.__name__)
    root["patternProperties"] = {"^x-": {"description": "a home for YAML anchors"}}
    root["properties"]["version"] = {"const": schema.FORMAT_VERSION}
    root["properties"]["target"]["examples"] = list(BUILT_IN)
    definitions[schema.TargetEntry.__name__]["properties"]["extends"]["examples"] = list(BUILT_IN)
    definitions[schema.Onnx.__name__]["properties"]["synthetic"] = {"enum": [*FAMILIES, None]}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    print(json.dumps({"$schema": dialect, **root, "title": "models.yaml", "$defs": definitions}, indent=2))
    return 0


def _loosened(node: Any) -> Any:
    """Widens a schema to what the loader accepts: a bare number counts as text, and an empty key as left out."""
    if isinstance(node, list):
        return list(map(_loosened, node))
    if not isinstance(node, dict):
        return node
    node = {key: _loosened(value) for key, value in node.items()}
    if node.get("type") == "string" and node.get("description") == "text":
        node["type"] = ["string", "number"]
    if "required" in node:
        for name in node["properties"].keys() - set(node["required"]):
            if {"type": "null"} not in (rule := node["properties"][name]).get("anyOf", ()):
                node["properties"][name] = {"anyOf": [rule, {"type": "null"}]}
    return node
