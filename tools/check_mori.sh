#!/usr/bin/env bash
# Hold our use of MoRI, and its stand-ins, to the Python layer of its real wheel. No GPU is needed.
# Arguments go to pytest.
set -euo pipefail
uv=${UV:-uv}
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' tests/stand_ins/mori_site/mori/__init__.py)
# Its native libraries are never loaded, so the build for any Python and glibc will do.
"$uv" pip install --quiet --python .venv --target "$scratch" --no-deps --only-binary :all: \
  --python-version 3.12 --python-platform x86_64-manylinux_2_39 "amd-mori==$version"
PYTHONPATH=$scratch .venv/bin/pytest tests/stand_ins/check_mori.py "$@"
