#!/usr/bin/env bash
# An ARM64 Python with ovbisect's dependencies, under qemu.
#
#     arm64.sh PREFIX [WHEEL]
#
# PREFIX/python emulates a Neoverse N1, on which OpenVINO computes in f16. With QEMU_CPU=cortex-a72 it computes in f32.
# Needs x86-64 Debian, micromamba and uv. It installs nothing outside PREFIX, and is safe to run again.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../../pyproject.toml")
mkdir -p "$1"
prefix=$(realpath "$1") wheel=${2:-}
# The host's own version, since only that one can compile the bytecode for it. Under qemu this would take minutes.
version=$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
# OpenVINO's wheel for ARM needs glibc 2.35.
glibc=2.39
sysroot=runtime/aarch64-conda-linux-gnu/sysroot

fetch_qemu() (
    # The lists of packages are the prefix's own, so this needs neither root nor apt's locks.
    mkdir -p "$prefix/apt/lists/partial"
    cd "$prefix/apt"
    options=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o Acquire::Retries=3 -o APT::Sandbox::User=root)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" download qemu-user-static
    dpkg-deb --fsys-tarfile qemu-user-static_*.deb | tar -x -C "$prefix" --strip-components=3 ./usr/bin/qemu-aarch64-static
    rm -r "$prefix/apt"
)

fetch_python() {
    CONDA_OVERRIDE_GLIBC=$glibc micromamba create --quiet --yes --prefix "$prefix/runtime" --platform linux-aarch64 \
        --override-channels --channel conda-forge "python=$version" libstdcxx "sysroot_linux-aarch64=$glibc"
    rm -rf "$prefix/$sysroot/lib64/locale"
}

# qemu 7.2 shows the host's /proc/cpuinfo, on which onnxruntime crashes. This one describes a Neoverse N1.
describe_the_processor() {
    mkdir -p "$prefix/$sysroot/proc"
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %d\nFeatures\t: fp asimd fphp asimdhp asimdrdm asimddp\nCPU implementer\t: 0x41\n' "$core"
        printf 'CPU architecture: 8\nCPU variant\t: 0x4\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n'
    done >"$prefix/$sysroot/proc/cpuinfo"
}

# The kernel knows nothing of qemu, so child processes start only if sys.executable is this script.
write_launcher() {
    cat >"$prefix/python" <<END
#!/bin/sh
prefix=\$(dirname "\$(realpath "\$0")")
export OPENVINO_TELEMETRY_OPTOUT=1 ORT_DISABLE_TELEMETRY=1
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE  # They would describe an x86 processor.
exec "\$prefix/qemu-aarch64-static" -cpu "\${QEMU_CPU:-neoverse-n1}" -L "\$prefix/$sysroot" \\
    -E LD_LIBRARY_PATH="\$prefix/runtime/lib" -E PYTHONHOME="\$prefix/runtime" \\
    -0 "\$prefix/python" "\$prefix/runtime/bin/python$version" "\$@"
END
    chmod +x "$prefix/python"
}

install() {
    uv pip install --quiet --target "$prefix/runtime/lib/python$version/site-packages" --only-binary :all: \
        --python-version "$version" --python-platform "aarch64-manylinux_${glibc/./_}" "$@"
}

if [ ! -x "$prefix/python" ]; then
    fetch_qemu
    fetch_python
    describe_the_processor
    write_launcher
fi
install --requirements "$project" huggingface_hub hypothesis pytest pytest-xdist

if [ -n "$wheel" ]; then
    install --no-deps --reinstall "$wheel"
fi
python3 -m compileall -qq -j 0 -x '/tests?/' "$prefix/runtime/lib/python$version" || true  # Some files are no modules.
