#!/usr/bin/env bash
# The oldest Python and the oldest release of each dependency that pyproject.toml allows.
#
#     floors.sh PREFIX [WHEEL]
#
# Needs micromamba and uv. It installs nothing outside PREFIX, and is safe to run again.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../../pyproject.toml")
mkdir -p "$1"
prefix=$(realpath "$1") wheel=${2:-}
oldest=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' "$project")

if [ ! -x "$prefix/python" ]; then
    micromamba create --quiet --yes --prefix "$prefix/runtime" --override-channels --channel conda-forge "python=$oldest"
    printf '#!/bin/sh\nexec "$(dirname "$(realpath "$0")")/runtime/bin/python" "$@"\n' >"$prefix/python"
    chmod +x "$prefix/python"
fi
python=$prefix/runtime/bin/python

uv pip compile --quiet --python "$python" --resolution lowest-direct --no-deps "$project" >"$prefix/floors.txt"
# The tools of the default tests are the newest that go with those. No recent NNCF does, so the extra `test` won't do.
uv pip install --quiet --python "$python" --requirements "$prefix/floors.txt" \
    hypothesis jsonschema junitparser markdown-it-py pytest pytest-xdist safetensors

if [ -n "$wheel" ]; then
    uv pip install --quiet --python "$python" --no-deps --reinstall "$wheel"
fi
# Tests start hundreds of workers. Where Python is told to keep no bytecode, each would compile its imports again.
"$python" -m compileall -qq -j 0 -x '/tests?/' "$prefix/runtime/lib/python$oldest" || true  # Some files are no modules.
