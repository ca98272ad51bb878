#!/bin/sh
# ./do [ARGUMENT...]   installs modelkiln into .venv if need be, and runs doit
# ./do test [ARG...]   runs the tests
# ./do lint            runs ruff and mypy
set -eu
cd "$(dirname "$0")"
python=.venv/bin/python

install() {
  stamp=".venv/installed-$1"
  wanted="$PWD $(cat pyproject.toml constraints.txt | cksum)"
  ! grep -qsxF "$wanted" "$stamp" .venv/installed-dev || return 0
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    base="${PYTHON:-python3}"
    "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "error: modelkiln needs Python 3.11 or newer: name one, as in PYTHON=python3.12 ./do" >&2
      exit 2
    }
    "$base" -m venv --clear .venv
  fi
  echo "installing into .venv" >&2
  "$python" -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable "$2" >&2
  echo "$wanted" >"$stamp"
}

case "${1:-}" in
test)
  shift
  install dev '.[dev]'
  exec "$python" -m pytest -n auto --dist loadfile --no-loadscope-reorder "$@"
  ;;
lint)
  install dev '.[dev]'
  "$python" -m ruff check .
  "$python" -m ruff format --check .
  exec "$python" -m mypy
  ;;
*)
  install base .
  exec "$python" -m doit "$@"
  ;;
esac
