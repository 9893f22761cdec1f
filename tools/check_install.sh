#!/usr/bin/env bash
# Install the package into a clean environment, and run the demo away from the checkout.
# The argument is what to install, such as git+file://PATH. The default is a wheel built now.
set -euo pipefail
uv=${UV:-uv}
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if [ $# -eq 0 ]; then
  "$uv" build --quiet --out-dir dist "$checkout"
  set -- dist/*.whl
fi
"$uv" venv --quiet --python "${PYTHON:-python3}" env
"$uv" pip install --quiet --python env "$1"
env/bin/dsv4-rocm recipes
env/bin/dsv4-rocm demo
