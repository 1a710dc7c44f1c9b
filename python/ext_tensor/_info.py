"""`ext-tensor info`: reports versions, devices, compilers and flags, and what is missing."""

import importlib.metadata
import platform
import re
import shlex
import subprocess
from collections.abc import Callable

from . import _core
from ._build import toolchain
from ._library import Library, builtins
from ._paths import cache_dir, get_cmake_dir, get_include, get_library_dir

_LABEL_WIDTH = 14

# The lines that can be printed alone, each by an option of its name, such as --cflags.
SETTINGS: dict[str, Callable[[], str]] = {
    "cflags": lambda: shlex.join([*toolchain.CPU_FLAGS, f"-I{get_include()}"]),
    "libs": lambda: shlex.join(
        [f"-L{get_library_dir()}", f"-Wl,-rpath,{get_library_dir()}", *toolchain.LIBRARIES]
    ),
    "cmake-dir": get_cmake_dir,
    "cache-dir": lambda: str(cache_dir()),
}


def _gpus() -> str:
    try:  # With no GPU, asking for the first one raises an error that says why there is none.
        gpus = [_core.describe_gpu(index) for index in range(max(_core.gpu_count(), 1))]
    except (RuntimeError, ValueError) as error:
        rebuild = "built without CUDA" in str(error)
        advice = "reinstall it where nvcc is on PATH" if rebuild else "nvidia-smi must list one"
        return f"missing: {error}; for a GPU, {advice}"
    return ", ".join(f"cuda:{i} {name} (sm_{number})" for i, (name, number) in enumerate(gpus))


def _gpu_code(library: Library) -> str:
    """Says which GPUs the library has code for, or that one of this machine's can't run it."""
    op = next(iter(library._declarations.values())).handle
    held = _core.gpu_code(op)
    numbers = {_core.describe_gpu(index)[1] for index in range(_core.gpu_count())}
    try:
        for number in sorted(numbers):
            _core.check_gpu_code(op, number)
    except RuntimeError as error:
        return f"missing: {error}"
    return f"{library.name} holds {held or 'none'}"


def _compiler(language: str) -> str:
    try:
        command = toolchain.compiler(language)
    except RuntimeError as error:
        return f"missing: {error}"
    printed = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"^.*\d+\.\d+\.\d+.*$", printed, re.MULTILINE)
    return f"{shlex.join(command)}: {version[0] if version else 'of no known version'}"


def _package(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"missing: pip install {name}"


def report(libraries: list[Library]) -> str:
    """The whole text. It covers the GPU code of the built-in ops and of `libraries`."""
    libc = " ".join(platform.libc_ver())
    rows = {
        "ext_tensor": f"{_core.__version__}, ABI {_core.ABI_VERSION}",
        "Python": f"{platform.python_version()} on {platform.machine()}, {libc}",
        "NumPy": _package("numpy"),
        "PyTorch": _package("torch"),
        "CPU": f"{_core.cpu_isa()}, {_core.get_num_threads()} threads",
        "GPU": _gpus(),
        "GPU code": ("\n" + " " * _LABEL_WIDTH).join(map(_gpu_code, [builtins, *libraries])),
        "C compiler": _compiler("c"),
        "C++ compiler": _compiler("c++"),
        "nvcc": _compiler("cuda"),
        "nvcc flags": shlex.join([*toolchain.CUDA_FLAGS, *toolchain.architecture_flags()]),
        **{name: setting() for name, setting in SETTINGS.items()},
    }
    return "\n".join(f"{name:<{_LABEL_WIDTH}}{value}" for name, value in rows.items())
