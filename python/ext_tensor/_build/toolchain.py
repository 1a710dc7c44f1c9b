"""Finds the compilers, and puts together our flags for them from the shared build settings."""

import os
import platform
import re
import shlex
import shutil

from . import gpus, settings

# For all code that runs on the CPU, be it from a C, a C++ or a CUDA file.
CPU_FLAGS = [
    *settings.words("op_optimization_flags", "op_position_independent_flags"),
    "-fvisibility=" + settings.VALUES["symbol_visibility"],
    *settings.words("op_warning_flags", "cpu_kernel_flags"),
]
# Each language's own, besides those.
C_FLAGS = [
    "-std=gnu" + settings.VALUES["c_standard"],
    *settings.words("op_c_and_cxx_error_flags", "op_c_error_flags"),
]
CXX_FLAGS = [
    "-std=gnu++" + settings.VALUES["cxx_standard"],
    *settings.words("op_c_and_cxx_error_flags"),
]
CUDA_FLAGS = [
    "-std=c++" + settings.VALUES["cuda_standard"],
    *settings.words("gpu_kernel_flags", "op_nvcc_flags"),
]
LINK_FLAGS = ["-shared", ",".join(["-Wl", *settings.words("op_linker_options")])]
LIBRARIES = ["-lext_tensor", *settings.words("op_system_libraries")]

# What to say if there is no compiler for a language.
MISSING = {
    "c": "no C compiler was found; install gcc (apt-get install gcc), or set CC",
    "c++": "no C++ compiler was found; install g++ (apt-get install g++), or set CXX",
    "cuda": "no nvcc was found; install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME",
}
_VARIABLES = {"c": "CC", "c++": "CXX", "cuda": "CUDACXX"}


def find_compiler(language: str) -> list[str] | None:
    """The command that compiles "c", "c++" or "cuda", or None if there is none.

    CC, CXX and CUDACXX come first. They may hold a launcher and flags, as in "ccache gcc -m64".
    """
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
    """As `find_compiler`, but raises RuntimeError if there is none."""
    if command := find_compiler(language):
        return command
    raise RuntimeError(MISSING[language])


def flags_of_each_isa() -> list[list[str]]:
    """The flags of each instruction set that this machine's kind of processor has."""
    if platform.machine() != "x86_64":
        return [[]]
    return [settings.words(f"x86_{isa}_flags") for isa in settings.words("x86_isas")]


def architectures() -> list[str]:
    """The GPU architectures to compile for, as CMake spells them: "90", "90-real" or "90-virtual".

    They are those in CUDAARCHS, or else those of this machine's GPUs, or else a set that any GPU
    can run.
    """
    setting = os.environ.get("CUDAARCHS", "").strip().lower()
    if setting in ("", "native"):
        native = [f"{number}-real" for number in gpus.architectures()]
        return native or settings.words("portable_gpu_architectures")
    named = setting.split(";")
    if not all(re.fullmatch(r"\d+[af]?(-real|-virtual)?", each) for each in named):
        raise ValueError(f"CUDAARCHS is {setting!r}, but must be like '80;90'")
    return named


def architecture_flags() -> list[str]:
    """nvcc's flags for them: "real" is machine code, "virtual" is PTX, and no suffix is both."""
    flags = []
    for each in architectures():
        number, _, only = each.partition("-")
        codes = {"real": ["sm"], "virtual": ["compute"], "": ["sm", "compute"]}[only]
        flags += [f"-gencode=arch=compute_{number},code={code}_{number}" for code in codes]
    return flags
