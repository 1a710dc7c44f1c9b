"""Loads op libraries. Each becomes a module, in which each op is a builtin function."""

import errno
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from . import _core
from ._declaration import Declaration
from ._paths import absolute, get_library_dir

Path = str | os.PathLike[str]


class Library(ModuleType):
    """A loaded op library, as `build`, `define` and `load` give.

    Each op is an attribute, and has its own help(). `__all__` lists the ops, `name` is the
    library's name, and `path` is its file.
    """

    __module__ = "ext_tensor"

    name: str
    path: str
    __all__: list[str]

    def __init__(self, path: str, address: int, name: str, ops: list[dict[str, Any]]) -> None:
        is_builtin = name == "ext_tensor"
        # An op pickles as its name within this module.
        module_name = "ext_tensor.ops" if is_builtin else f"ext_tensor.ops.{name}"
        super().__init__(module_name, f"The ops of {path}.")
        self.name, self.path, self.__all__ = name, path, sorted(op["name"] for op in ops)
        # _origin.py sets these three, for a library that `build` made.
        self._origin: Any = None
        self._source_digests: list[str] = []
        self._ambiguities: dict[str, str] = {}  # by op: why its name alone can't identify it
        self._address = address  # of its ext_library
        self._digest = None if is_builtin else digest_of(path)
        # For each op, a function that calls it through PyTorch's dispatcher. torch/ fills this in.
        self._in_torch: dict[str, Callable[..., Any]] = {}
        self._declarations = {op["name"]: Declaration.parse(op, self.__all__) for op in ops[::-1]}
        for op in self._declarations.values():
            if op.name in vars(self):
                raise RuntimeError(
                    f"can't load {path}: the op {op.name} would hide Library.{op.name}"
                )
            doc = f"{op.signature()}\n--\n\n{op.description()}"  # the form that inspect can read
            dispatch = partial(Library._dispatch, self, op.name)
            setattr(self, op.name, _core.function_of(op.handle, module_name, doc, dispatch))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        ops = ", ".join(self.__all__)
        raise AttributeError(f"the library {self.name} has no op {name!r}; it has {ops}")

    def __repr__(self) -> str:
        return f"<ext_tensor.Library {self.name} from {self.path!r}: {', '.join(self.__all__)}>"

    def __reduce__(self) -> tuple[object, ...]:
        from ._origin import restore

        return (restore, (self.path, *self._origin)) if self._origin else (load, (self.path,))

    def _kernel_of(self, op: str) -> Callable[..., Any]:
        """A function that runs the op with no autograd, and gives its `saved` outputs too."""
        return _core.function_of(self._declarations[op].handle, __name__, "", None)

    def _dispatch(self, op: str, /, *args: Any, **kwargs: Any) -> Any:
        """The extension calls this for a call that must go through PyTorch's dispatcher."""
        if op not in self._in_torch:  # Importing torch/ registers every loaded op.
            importlib.import_module(".torch", __package__)
        return self._in_torch[op](*args, **kwargs)


_by_address: dict[int, Library] = {}
# Functions to call with each library that is loaded from now on. PyTorch and JAX each add one.
on_load: list[Callable[[Library], None]] = []


def loaded() -> list[Library]:
    """Every library, in the order in which each was last loaded."""
    return list(_by_address.values())


def digest_of(path: str) -> str:
    import hashlib  # here, as it is slow to import

    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()


def _library_of(path: str, address: int, name: str, ops: list[dict[str, Any]]) -> Library:
    if address in _by_address:
        return _by_address.setdefault(address, _by_address.pop(address))  # moves it to the end
    return _by_address.setdefault(address, Library(path, address, name, ops))


builtins = _library_of(
    os.path.join(get_library_dir(), "libext_tensor.so.0"), *_core.describe_builtins()
)


def open_library(path: Path) -> Library:
    """Loads a library's file. The caller must then `announce` it."""
    path = absolute(path)
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, "there is no such library", path)
    library = _library_of(path, *_core.load_library(path))
    if library is not builtins:
        library.path = path  # the file may have moved since it was first loaded
    return library


def _for_unpickling(library: Library) -> ModuleType:
    """The module in which pickle looks up the library's ops. It refuses an ambiguous one."""
    if not library._ambiguities:
        return library

    def find(name: str) -> Any:
        if name in library._ambiguities:
            raise RuntimeError(library._ambiguities[name])
        return getattr(library, name)

    module = ModuleType(library.__name__)
    vars(module)["__getattr__"] = find
    return module


def announce(library: Library) -> Library:
    """Makes a library known by its name: to pickle, by way of sys.modules, and to each host."""
    if library is not builtins:
        sys.modules[library.__name__] = _for_unpickling(library)
        for tell in on_load:
            tell(library)
    return library


def load(path: Path) -> Library:
    """Loads an op library that is built already, by `build`, CMake or any compiler.

        lib = ext_tensor.load("libnorms.so")
        y = lib.rms_norm(x, weight)

    It takes over the name of any earlier library of that name, whose ops keep working.
    """
    return announce(open_library(path))


load.__module__ = "ext_tensor"  # saved pickles name this, so it must not change
