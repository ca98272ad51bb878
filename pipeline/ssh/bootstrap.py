"""The first code that a device runs. It reads the agent's modules from standard input, and runs them from memory.

Any Python 3 must be able to parse it, so that one which is too old can say so.
"""

import base64
import importlib.util
import json
import sys
import zlib
from typing import Any

OLDEST_PYTHON = (3, 11)
TOO_OLD = 97  # the exit status of a Python that is too old


class _FromMemory:
    def __init__(self, modules: "dict[str, tuple[str, str]]") -> None:
        self._modules = modules  # the file name and the source, by module name

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self._modules:
            return None
        loader: Any = self
        return importlib.util.spec_from_loader(name, loader, is_package=self._modules[name][0].endswith("__init__.py"))

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__file__, source = self._modules[module.__name__]
        exec(compile(source, module.__file__, "exec"), vars(module))


if __name__ == "__main__":
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(TOO_OLD)
    sys.meta_path.insert(0, _FromMemory(json.loads(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))))
    from pipeline.ssh.agent import serve

    serve()
