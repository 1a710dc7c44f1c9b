"""Finds the compilers, and says what they are given."""

import os
import re
import shlex
import shutil
from pathlib import Path

from .._paths import get_cmake_dir
from . import gpus

# Loops with calls and `?:` vectorise only with the two -fno flags, which change no result. No
# multiply and add are fused, so that both devices round alike.
HOST_FLAGS = [
    *("-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-fopenmp-simd"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
]
# Each of these would otherwise be a warning now, and a crash later.
C_FLAGS = [
    *("-std=gnu11", "-Werror=implicit-function-declaration", "-Werror=return-type"),
    *("-Werror=incompatible-pointer-types", "-Werror=int-conversion"),
]
CXX_FLAGS = ["-std=gnu++17", "-Werror=return-type"]
# A pointwise op has several kernels, which --split-compile optimises on all cores.
CUDA_FLAGS = ["-std=c++17", "--fmad=false", "--split-compile=0"]
LINK_FLAGS = ["-shared", "-Wl,--no-undefined,--exclude-libs,ALL,--as-needed"]

MISSING = {
    "c": "no C compiler was found; install gcc (apt-get install gcc), or set CC",
    "c++": "no C++ compiler was found; install g++ (apt-get install g++), or set CXX",
    "cuda": "no nvcc was found; install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME",
}
_VARIABLES = {"c": "CC", "c++": "CXX", "cuda": "CUDACXX"}


def find_compiler(language: str) -> list[str] | None:
    """The command for "c", "c++" or "cuda"."""
    if setting := os.environ.get(_VARIABLES[language], "").strip():
        program, *flags = [setting] if shutil.which(setting) else shlex.split(setting)
        if path := shutil.which(program):
            return [os.path.abspath(path), *flags]
        raise RuntimeError(f"{_VARIABLES[language]} is {setting!r}, which is not a program")
    names = {
        "c": ["cc", "gcc"],
        "c++": ["c++", "g++"],
        "cuda": ["nvcc", "/usr/local/cuda/bin/nvcc"],
    }
    if home := os.environ.get("CUDA_HOME"):
        names["cuda"].insert(0, os.path.join(home, "bin", "nvcc"))
    return next(
        ([os.path.abspath(path)] for path in map(shutil.which, names[language]) if path), None
    )


def compiler(language: str) -> list[str]:
    if command := find_compiler(language):
        return command
    raise RuntimeError(MISSING[language])


def _for_any_gpu() -> list[str]:
    text = Path(get_cmake_dir(), "architectures.txt").read_text()
    return [line for line in text.splitlines() if line[:1].isdigit()]


def architectures() -> list[str]:
    """Those that CUDAARCHS names as CMake reads it, or else this machine's, or else any GPU's."""
    setting = os.environ.get("CUDAARCHS", "").strip().lower()
    if setting in ("", "native"):
        return [f"{number}-real" for number in gpus.architectures()] or _for_any_gpu()
    named = setting.split(";")
    if not all(re.fullmatch(r"\d+[af]?(-real|-virtual)?", each) for each in named):
        raise ValueError(f"CUDAARCHS is {setting!r}, but must be like '80;90'")
    return named


def architecture_flags() -> list[str]:
    flags = []
    for each in architectures():
        number, _, only = each.partition("-")
        codes = {"real": ["sm"], "virtual": ["compute"], "": ["sm", "compute"]}[only]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    return flags
