"""Tells the user how to install one of modelkiln's extras."""

import os
import shlex

from stages.protocol.code import ROOT


def install_hint(extra: str, root: str = ROOT) -> str:
    """Names the checkout, since `pip install modelkiln[...]` would look on PyPI, where the project is not."""
    if os.path.isfile(f"{root}/pyproject.toml"):  # this copy runs from the checkout, and should go on doing so
        return f"run `pip install -e {shlex.quote(f'{root}[{extra}]')}`"
    return f"run `pip install '.[{extra}]'` in modelkiln's checkout"
