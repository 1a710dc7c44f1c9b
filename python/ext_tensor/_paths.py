"""Where the installed package keeps its headers and libraries, and where builds are cached."""

import os
from pathlib import Path

from . import _core


def get_include() -> str:
    """The folder that holds ext_tensor.h, for a compiler's -I."""
    return str(Path(_core.__file__).with_name("include"))


def get_library_dir() -> str:
    """The folder that holds libext_tensor.so, for a linker's -L."""
    return str(Path(_core.__file__).with_name("lib"))


def get_cmake_dir() -> str:
    """The folder of the CMake package. As ext_tensor_DIR, it lets find_package find us."""
    return str(Path(get_library_dir(), "cmake", "ext_tensor"))


def cache_dir() -> Path:
    """The folder in which `build` keeps libraries."""
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EXT_TENSOR_CACHE") or Path(shared, "ext_tensor")).absolute()


def absolute(path: str | bytes | os.PathLike[str]) -> str:
    """Makes a path absolute, and resolves only the symbolic links that come before a "..".

    os.path.abspath would turn "link/../x" into "x", but it means the x beside the link's target.
    """
    whole = Path(os.fsdecode(path)).absolute()
    if ".." not in whole.parts:
        return str(whole)
    last = len(whole.parts) - whole.parts[::-1].index("..")
    return str(Path(os.path.realpath(Path(*whole.parts[:last])), *whole.parts[last:]))
