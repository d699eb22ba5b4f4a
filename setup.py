"""Builds the pass filter and the recorder. Without a compiler, or off Linux, the install goes on without them."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

WORKERS, RECORDER = "ovbisect/runtimes/workers", "ovbisect/capture/recorder"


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


LIBRARIES = [library(WORKERS, "_pass_filter", "pass_filter.cpp", "-std=c++17")]
if sysconfig.get_platform().endswith("x86_64"):  # the recorder relies on its calling convention
    LIBRARIES += [
        # OpenVINO's exceptions pass through the shim.
        library(RECORDER, "_shim", "shim.c", "-fasynchronous-unwind-tables"),
        library(RECORDER, "_recorder", "recorder.cpp", "-std=c++17", "-fvisibility=hidden"),
    ]

if sys.platform == "linux":
    setup(ext_modules=LIBRARIES, options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
