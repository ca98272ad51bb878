"""Writes the workflow of `init --ci github`. A user's text goes only into its `env`, and never into a script."""

import contextlib
import importlib.metadata
import json
import re
import string
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.run import host
from pipeline.target.toolchain import LIBRARIES
from stages.protocol.code import ROOT
from stages.protocol.urls import public

_PATH = ".github/workflows/modelkiln.yml"
_SOURCE_VARIABLE = "MODELKILN_SOURCE"
_SETUP = """\
- uses: actions/checkout@v4
  with: {submodules: recursive, lfs: true, persist-credentials: false}
- uses: actions/setup-python@v5
  with:
    python-version: ${{ env.PYTHON_VERSION }}
- name: Install modelkiln
  run: |
    extras='[amd,hf,http,qcom,s3]'
    case "${SOURCE:?say where modelkiln is, in SOURCE}" in
      git+*) wanted="modelkiln$extras @ $SOURCE" ;;
      *) wanted="./$SOURCE$extras" ;;
    esac
    read -ra pins <<<"$LIBRARIES"
    python -m pip install "$wanted" "${pins[@]}"
"""


class _Template(string.Template):
    delimiter = "%"  # both GitHub and the shell use the dollar sign


def write() -> None:
    """GitHub reads workflows only at the top of the repository, which may lie above the project."""
    repository = _repository()
    path = repository / _PATH
    if path.exists() or path.is_symlink():
        raise KilnError(f"there is a {path} already: edit it, or delete it to get a new one")
    source = _source(repository)
    text = _Template(Path(__file__).with_suffix(".yml").read_text(encoding="utf-8")).substitute(
        project=_literal(Path.cwd().relative_to(repository).as_posix()),
        source=_literal(source) if source else f"${{{{ vars.{_SOURCE_VARIABLE} }}}}",
        python=_literal(f"{sys.version_info.major}.{sys.version_info.minor}"),
        libraries=_literal(" ".join(f"{name}=={importlib.metadata.version(name)}" for name in LIBRARIES)),
        setup=textwrap.indent(_SETUP, " " * 6).rstrip(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(f"wrote {path}: its first lines say what to set on GitHub")
    if not source:
        print(f"note: this modelkiln has no git URL, so set the variable {_SOURCE_VARIABLE} there to git+URL@COMMIT")


def _literal(text: str) -> str:
    """Quotes text for YAML. GitHub evaluates `${{` even within quotes, so that becomes an expression which gives it."""
    quoted = json.dumps(text.replace("${{", "${{ '${{' }}"), ensure_ascii=False)
    if not quoted.isprintable():
        raise KilnError(f"a workflow cannot name {text!a}: rename that folder")
    return quoted


def _repository() -> Path:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)


def _source(repository: Path) -> str | None:
    """Finds where a runner can get this very modelkiln: in the user's repository, or at the URL that it came from."""
    checkout = Path(ROOT)
    if not (checkout / "pyproject.toml").is_file():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            origin = json.loads(importlib.metadata.distribution("modelkiln").read_text("direct_url.json") or "{}")
            if origin.get("vcs_info", {}).get("vcs") == "git":
                return _git_url(origin["url"], origin["vcs_info"]["commit_id"])
            if "dir_info" in origin:
                checkout = Path(unquote(urlsplit(origin["url"]).path))
    if not (checkout / "pyproject.toml").is_file():
        return None
    if (checkout := checkout.resolve()).is_relative_to(repository):
        return checkout.relative_to(repository).as_posix()
    if not (checkout / ".git").exists():
        return None
    git = ["git", "-C", str(checkout)]
    remote = host.first_line_of([*git, "config", "--get", "remote.origin.url"])
    return _git_url(remote, host.first_line_of([*git, "rev-parse", "--verify", "--quiet", "HEAD"]))


def _git_url(url: str, commit: str) -> str | None:
    """A runner has no SSH key, so this asks the same host over HTTPS. It leaves out any login."""
    if over_ssh := re.fullmatch(r"ssh://(?:[^/]*@)?([^:/]+)(?::\d+)?/(.+)|(?:[^/:]*@)?([^:/]+):(?!//)(.+)", url):
        url = f"https://{'/'.join(filter(None, over_ssh.groups()))}"
    return f"git+{public(url)}@{commit}" if url.startswith(("https://", "http://")) and commit else None
