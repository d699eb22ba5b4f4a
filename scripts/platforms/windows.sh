#!/usr/bin/env bash
# A Windows Python with ovbisect's dependencies, under Wine.
#
#     windows.sh PREFIX [WHEEL]
#
# PREFIX/python is that of a virtual environment, PREFIX/run starts any other .exe, and PREFIX/stop ends Wine.
# Needs x86-64 Debian, micromamba and uv. It installs Wine with apt if that is missing, and is safe to run again.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../../pyproject.toml")
mkdir -p "$1"
prefix=$(realpath "$1") wheel=${2:-}
# The host's own version, so that the host can compile the bytecode, which is faster.
version=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
packages=$prefix/venv/Lib/site-packages

install_wine() {
    local as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 wine wine64 binutils-mingw-w64-x86-64 >/dev/null
}

fetch_python() {
    micromamba create --quiet --yes --prefix "$prefix/runtime" --platform win-64 \
        --override-channels --channel conda-forge "python=$version"
    rm -rf "$prefix/runtime/lib"  # pip lands there, in a Unix layout, and would hide "Lib".
}

write_launchers() {
    cat >"$prefix/run" <<'END'
#!/usr/bin/env bash
prefix=$(dirname "$(realpath "$0")")
export WINEPREFIX=$prefix/wine WINEDEBUG=${WINEDEBUG:--all} OPENVINO_TELEMETRY_OPTOUT=1 ORT_DISABLE_TELEMETRY=1
export LC_ALL=C.UTF-8  # Wine reads the names of files in this. Programs still get the code page 1252.
unset TMPDIR
# Microsoft's own C and C++ runtimes, not Wine's; no Mono, no Gecko, and no debugger that waits after a crash.
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,concrt140=n,b"
WINEDLLOVERRIDES+=";mscoree,mshtml,winemenubuilder.exe,winedbg.exe=d"
export WINEPATH="Z:$prefix/venv/Scripts;Z:$prefix/runtime;Z:$prefix/runtime/Library/bin"
# Wine's services would inherit the caller's pipes and hold them open, so they start first, and stay for 5 minutes.
mkdir -p "$WINEPREFIX"
if wineserver -p300 </dev/null &>/dev/null; then wine wineboot </dev/null &>/dev/null; fi
[ -t 1 ] && [ -t 2 ] && exec wine "$@"
# Python can't start with its output in a Unix file, so it gets pipes.
set -o pipefail
{ wine "$@" 2>&1 >&3 3>&- | cat >&2; } 3>&1 | cat
END
    cat >"$prefix/stop" <<'END'
#!/bin/sh
WINEPREFIX=$(dirname "$(realpath "$0")")/wine exec wineserver -k
END
    cat >"$prefix/python" <<'END'
#!/bin/sh
prefix=$(dirname "$(realpath "$0")")
exec "$prefix/run" "$prefix/venv/Scripts/python.exe" "$@"
END
    chmod +x "$prefix"/{run,stop,python}
}

# Wine 8 lacks this library, without which nothing written in Rust loads: tokenizers, safetensors and uv.
add_random_numbers() {
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >"$prefix/random.def"
    x86_64-w64-mingw32-as /dev/null -o "$prefix/random.o"
    x86_64-w64-mingw32-ld --shared -e 0 "$prefix"/random.{o,def} \
        -o "$prefix/wine/drive_c/windows/system32/bcryptprimitives.dll"
    rm "$prefix"/random.{o,def}
}

type wine x86_64-w64-mingw32-ld &>/dev/null || install_wine
write_launchers
if [ ! -f "$prefix/venv/Scripts/python.exe" ]; then
    fetch_python
    "$prefix/run" winecfg -v win10
    add_random_numbers
    "$prefix/run" "$prefix/runtime/python.exe" -m venv --without-pip "Z:$prefix/venv"
fi
uv pip install --quiet --target "$packages" --only-binary :all: --python-version "$version" --python-platform windows \
    --requirements "$project" hypothesis jsonschema junitparser markdown-it-py playwright pytest pytest-timeout \
    pytest-xdist safetensors

if [ -n "$wheel" ]; then
    # Only an installer that runs on Windows writes ovbisect.exe.
    "$prefix/python" -m uv pip install --quiet --offline --no-cache --no-deps --reinstall "Z:$(realpath "$wheel")"
fi
python3 -m compileall -qq -j 0 -x '/tests?/' "$prefix/runtime/Lib" "$packages" || true  # Some files are no modules.
