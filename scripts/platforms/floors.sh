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

if [ ! -x "$prefix/python" ]; then
    oldest=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' "$project")
    micromamba create --quiet --yes --prefix "$prefix/runtime" --override-channels --channel conda-forge "python=$oldest"
    printf '#!/bin/sh\nexec "$(dirname "$(realpath "$0")")/runtime/bin/python" "$@"\n' >"$prefix/python"
    chmod +x "$prefix/python"
fi
python=$prefix/runtime/bin/python

# The tools of the tests have no floors, so they are the newest that go with these pins.
uv pip compile --quiet --python "$python" --resolution lowest-direct --no-deps "$project" >"$prefix/floors.txt"
uv pip install --quiet --python "$python" --constraints "$prefix/floors.txt" --requirements "$project" --extra test

if [ -n "$wheel" ]; then
    uv pip install --quiet --python "$python" --no-deps --reinstall "$wheel"
fi
# Tests start hundreds of workers. Where Python is told to keep no bytecode, each would compile its imports again.
"$python" -m compileall -qq -j 0 -x '/tests?/' "$prefix"/runtime/lib/python3.*/ || true  # Some files are no modules.
