"""Builds the pass filter, and on Linux the recorder. Where that fails, the install goes on without them."""

import os
import subprocess
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

WORKERS, RECORDER = "ovbisect/runtimes/workers", "ovbisect/capture/recorder"
# With _PYTHON_HOST_PLATFORM alone, a build for Windows on another system would fetch the zig for Windows.
TARGET = os.environ.get("OVBISECT_BUILD_FOR") or sysconfig.get_platform()
# One series only, since workers/windows_runtime.h fits its libc++.
ZIG = "ziglang==0.17.*"


def library(folder: str, name: str, source: str, *flags: str) -> Extension:
    """A plain shared library, which Python never imports. So one build serves every Python."""
    return Extension(
        f"{folder.replace('/', '.')}.{name}",
        [f"{folder}/{source}"],
        depends=sorted(glob(f"{folder}/*.h")),
        extra_compile_args=["-g0", *flags],
        libraries=["dl", "pthread"],
        py_limited_api=True,
        optional=True,
    )


class BuildWithZig(build_ext):
    """Makes DLLs with the Clang in the package ziglang, so that Windows needs no Visual Studio."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".dll"

    def build_extension(self, ext: Extension) -> None:
        path = self.get_ext_fullpath(ext.name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.makedirs(self.build_temp, exist_ok=True)
        compiled = os.path.join(self.build_temp, "filter.obj")
        # workers/windows_runtime.h says why it links no runtime but that of Windows.
        compiling = [
            *("c++", "-c", "-O2", "-g0", "-std=c++20", "-fms-extensions", "-Wno-nullability-completeness"),
            *("-fno-exceptions", "-fno-threadsafe-statics", "-fno-c++-static-destructors"),
            *("-Werror=global-constructors", *ext.sources, "-o", compiled),
        ]
        linking = [
            *("build-lib", "-dynamic", "-fstrip", "-fno-entry", "-fno-compiler-rt", "-fno-ubsan-rt"),
            *("-fno-emit-implib", "-OReleaseSmall", compiled, "-lkernel32", "-lucrtbase", f"-femit-bin={path}"),
        ]
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), os.path.abspath(self.build_temp))
        for step in (compiling, linking):
            command = [sys.executable, "-m", "ziglang", *step, "-target", "x86_64-windows-gnu"]
            if subprocess.run(command, env={**os.environ, **caches}).returncode:
                raise CompileError(f"zig could not build {ext.name}")


LIBRARIES = [library(WORKERS, "_pass_filter", "pass_filter.cpp", "-std=c++17")]
ANY_PYTHON = {"bdist_wheel": {"py_limited_api": "cp310", "plat_name": TARGET}}

if TARGET == "win-amd64":
    setup(ext_modules=LIBRARIES, options=ANY_PYTHON, cmdclass={"build_ext": BuildWithZig}, setup_requires=[ZIG])
elif TARGET.startswith("linux"):
    if TARGET == "linux-x86_64":  # the recorder relies on its calling convention
        LIBRARIES += [
            # OpenVINO's exceptions pass through the shim.
            library(RECORDER, "_shim", "shim.c", "-fasynchronous-unwind-tables"),
            library(RECORDER, "_recorder", "recorder.cpp", "-std=c++17", "-fvisibility=hidden"),
        ]
    setup(ext_modules=LIBRARIES, options=ANY_PYTHON)
else:
    setup()
