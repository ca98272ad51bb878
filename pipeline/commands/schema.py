"""`modelkiln schema`: models.yaml as a JSON Schema, made from the types that the loader checks it with."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from pipeline.commands.table import Parser
from pipeline.registry import schema
from pipeline.registry.exports import options_of
from pipeline.registry.targets import BUILT_IN
from stages.export import format
from stages.protocol.synthetic import FAMILIES


def main(arguments: Sequence[str]) -> int:
    Parser("schema").with_json().parse_args(arguments)
    names = list(format.names())
    (_, *options), definitions = msgspec.json.schema_components([schema.Root, *map(options_of, names)])
    with_options = {"type": "object", "properties": dict(zip(names, options, strict=True)), "required": []}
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
    """The loader reads a bare number as the text that was typed, and a key with no value as left out."""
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
