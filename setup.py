"""Builds the pass filter. Without a compiler, or off Linux, the install goes on without it."""

import sys

from setuptools import Extension, setup

# A plain shared library that ctypes loads, so one build serves every Python.
PASS_FILTER = Extension(
    "ovbisect.runtimes.workers._pass_filter",
    ["ovbisect/runtimes/workers/pass_filter.cpp"],
    depends=["ovbisect/runtimes/workers/pass_details.h"],
    extra_compile_args=["-std=c++17", "-g0"],
    libraries=["dl"],
    py_limited_api=True,
    optional=True,
)

if sys.platform == "linux":
    setup(ext_modules=[PASS_FILTER], options={"bdist_wheel": {"py_limited_api": "cp310"}})
else:
    setup()
