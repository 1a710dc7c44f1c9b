"""Op libraries, as modules of builtin functions."""

import errno
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import _core
from ._declaration import Declaration
from ._paths import get_library_dir

Path = str | os.PathLike[str]


class Library(ModuleType):
    """A loaded op library. Each op is an attribute, and `path` is its file."""

    name: str
    path: str
    __all__: list[str]
    _declarations: dict[str, Declaration]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        ops = ", ".join(self.__all__)
        raise AttributeError(f"the library {self.name} has no op {name!r}; it has {ops}")

    def __repr__(self) -> str:
        return f"<ext_tensor.Library {self.name} from {self.path!r}: {', '.join(self.__all__)}>"

    def __reduce__(self) -> tuple[object, ...]:
        return load, (self.path,)


_by_address: dict[int, Library] = {}


def _library_of(path: str, address: int, name: str, ops: list[dict[str, Any]]) -> Library:
    if address in _by_address:
        return _by_address[address]
    # An op pickles as its name within this module.
    module_name = "ext_tensor.ops" if name == "ext_tensor" else f"ext_tensor.ops.{name}"
    library = Library(module_name, f"The ops of {path}.")
    library.name, library.path = name, path
    library.__all__ = sorted(op["name"] for op in ops)
    library._declarations = {op["name"]: Declaration.parse(op) for op in reversed(ops)}
    for op in library._declarations.values():
        if op.name in vars(library):
            raise RuntimeError(f"can't load {path}: the op {op.name} would hide Library.{op.name}")
        doc = f"{op.signature()}\n--\n\n{op.description()}"  # where inspect finds a signature
        setattr(library, op.name, _core.function_of(op.handle, module_name, doc))
    return _by_address.setdefault(address, library)


builtins = _library_of(
    os.path.join(get_library_dir(), "libext_tensor.so.0"), *_core.describe_builtins()
)


def load(path: Path) -> Library:
    """Loads a built op library. It replaces any earlier one of its name, whose ops keep working."""
    path = os.path.abspath(os.fsdecode(path))
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "there is no such library", path)
    library = _library_of(path, *_core.load_library(path))
    if library is not builtins:
        library.path = path  # the file may have moved since it was first loaded
        sys.modules[library.__name__] = library
    return library
