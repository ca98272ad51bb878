"""The commands that write or describe models.yaml: init and schema."""

import json
from pathlib import Path
from typing import Any

import msgspec

from modelkiln import OVERRIDDEN
from modelkiln_runtime.errors import KilnError
from pipeline.commands import github_workflow
from pipeline.commands.parser import JSON, CommandArgument, Options, command
from pipeline.registry import formats, schema
from pipeline.registry.exports import options_of
from pipeline.registry.load import NAME
from pipeline.registry.targets import BUILT_IN
from stages.protocol.synthetic import FAMILIES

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


@command(CommandArgument("--ci", choices=("github",), help="also write a workflow; in a project, only that"))
def init(options: Options) -> int:
    if options.ci:
        github_workflow.write()
    if Path(NAME).exists():
        if options.ci:
            return 0
        raise KilnError(f"there is a {NAME} here already: edit it, or run `modelkiln` to build it")
    for name, text in _FILES.items():
        if not (path := Path(name)).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            print(f"wrote {name}")
    print("run `modelkiln` to build the demo model")
    return 0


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
