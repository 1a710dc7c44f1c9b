"""Where the wheel keeps what programs and op libraries are built against, and where builds go."""

import os
from pathlib import Path

from . import _core


def get_include() -> str:
    """The folder that holds ext_tensor.h."""
    return str(Path(_core.__file__).with_name("include"))


def get_library_dir() -> str:
    """The folder in which -lext_tensor finds the library."""
    return str(Path(_core.__file__).with_name("lib"))


def get_cmake_dir() -> str:
    """What to give CMake as ext_tensor_DIR."""
    return str(Path(get_library_dir(), "cmake", "ext_tensor"))


def cache_dir() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EXT_TENSOR_CACHE") or Path(shared, "ext_tensor")).absolute()


def absolute(path: str | bytes | os.PathLike[str]) -> str:
    """Not os.path.abspath, which is wrong about a ".." that follows a link."""
    whole = Path(os.fsdecode(path)).absolute()
    if ".." not in whole.parts:
        return str(whole)
    last = len(whole.parts) - whole.parts[::-1].index("..")
    return str(Path(os.path.realpath(Path(*whole.parts[:last])), *whole.parts[last:]))
