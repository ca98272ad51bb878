"""`python -m modelkiln_runtime verify FOLDER`, for a machine that has only numpy and tinygrad."""

import argparse
import contextlib
import gc
import os
import subprocess
import sys
from pathlib import Path

from .comma.guard import Guard
from .comma.state import DeviceNeeded
from .errors import KilnError
from .format import export_manifest
from .format.tinygrad_tree import Tree
from .verify import ALLOW_HELP, FOLDER_HELP, REQUIRE_HELP, TUNE_HELP, verifiable_in, verify, write_tuned_copy


def main() -> int:
    parser = argparse.ArgumentParser("python -m modelkiln_runtime", description="Checks releases on this machine.")
    parser.add_argument("command", choices=["verify"])
    parser.add_argument("folder", type=Path, help=FOLDER_HELP)
    parser.add_argument("--tune", type=Path, metavar="NEW_FOLDER", help=TUNE_HELP)
    parser.add_argument("--require-device", action="store_true", help=REQUIRE_HELP)
    parser.add_argument("--allow", choices=["unchecked"], help=ALLOW_HELP)
    options, guard = parser.parse_args(), Guard()

    def stop() -> None:
        print(f"error: {guard.objection}", file=sys.stderr, flush=True)
        os._exit(1)  # another thread calls this, while the main one may be waiting for the GPU

    written = [str(options.tune)] if options.tune else []
    try:
        with contextlib.closing(guard), guard.watching(written, stop, lambda note: print(note, file=sys.stderr)):
            return _verify(options)
    except DeviceNeeded as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _verify(options: argparse.Namespace) -> int:
    _adopt_settings(verifiable_in(options.folder)[0])
    if options.tune:
        return _tune(options.folder, options.tune, ["--allow", options.allow] if options.allow else [])
    failed = False
    for folder in verifiable_in(options.folder):
        verdict = verify(folder).judged(options.require_device, bool(options.allow))
        print(verdict.report(str(folder)), flush=True)
        failed |= bool(verdict.problems)
        gc.collect()  # a JIT is full of cycles, and the next release needs its memory
    return int(failed)


def _adopt_settings(folder: Path) -> None:
    """A cross-build's device must be opened as its builder assumed. tinygrad reads its settings as it is imported."""
    with contextlib.suppress(KilnError, OSError), export_manifest.opened(folder) as release:  # `verify` reports these
        if (tools := release.manifest.toolchain).cross and (tree := Tree.importable()):
            os.environ.update(tree.settings(tools.env) | dict(os.environ))


def _tune(folder: Path, destination: Path, flags: list[str]) -> int:
    try:
        print(f"tuned   {destination}: {write_tuned_copy(folder, destination)} kernels", flush=True)
    except (KilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return subprocess.call([sys.executable, "-m", str(__package__), "verify", destination, *flags])


if __name__ == "__main__":
    sys.exit(main())
