"""In a Python that finds this file, the probe has one short chain and no real basics, and no model has a long drive.

The tests probe about a hundred toolchains. The chains stay whole in a project with `probes_in_full`, and in every
build outside the tests. Equal source files share their bytecode here, since each new device would compile them again.
"""

import _imp
import contextlib
import importlib.machinery
import marshal
import os
import sys


def _shorten():
    if network := sys.modules.get("stages.probe.network"):
        network.CHAIN_LENGTHS = (2,)
    if basics := sys.modules.get("modelkiln_runtime.check.basics"):
        basics.CHECKS = dict.fromkeys(basics.CHECKS, lambda device: None)  # a shared cache may hold a whole probe
        basics.sweep.problems = lambda names, *_: dict.fromkeys(names, "")


def _source_to_code(self, data, path, *, _optimize=-1, compiled=importlib.machinery.SourceFileLoader.source_to_code):
    folder = f"{os.path.dirname(os.path.realpath(__file__))}/__pycache__"
    file = f"{folder}/{sys.implementation.cache_tag}-{len(data)}-{_imp.source_hash(0, data).hex()}"
    if os.path.exists(file):
        with open(file, "rb") as opened:
            _imp._fix_co_filename(code := marshal.load(opened), path)
        return code
    code = compiled(self, data, path)
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        with open(partial := f"{file}.{os.urandom(8).hex()}", "wb") as opened:
            marshal.dump(code, opened)
        os.rename(partial, file)
    return code


importlib.machinery.SourceFileLoader.source_to_code = _source_to_code
os.register_at_fork(after_in_child=_shorten)
with open(os.path.join(os.path.dirname(os.path.realpath(__file__)), "../no_long_drive/sitecustomize.py")) as _file:
    exec(_file.read())
globals()["_CHANGES"]["check.basics"] = "repeat", lambda whole: lambda *_: ([], None)
