"""`modelkiln init`"""

from collections.abc import Sequence
from pathlib import Path

from modelkiln_runtime.errors import KilnError
from pipeline.commands.table import OVERRIDDEN, Parser
from pipeline.registry.load import NAME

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
    "dodo.py": "from pipeline.tasks.handover import hand_over\n\nhand_over()\n",
    "doit.cfg": "[COMMAND]\n" + "".join(f"{name} = pipeline.tasks.overrides:{name}\n" for name in OVERRIDDEN),
    "artifacts/.gitignore": "*\n",
}


def main(arguments: Sequence[str]) -> int:
    Parser("init").parse_args(arguments)
    if Path(NAME).exists():
        raise KilnError(f"there is a {NAME} here already: edit it, or run `modelkiln` to build it")
    for name, text in _FILES.items():
        if not (path := Path(name)).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
            print(f"wrote {name}")
    print("run `modelkiln` to build the demo model")
    return 0
