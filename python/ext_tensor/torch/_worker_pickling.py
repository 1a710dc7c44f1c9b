"""Sends an op to a spawned process, such as a DataLoader's worker, together with its library.

An op usually pickles as its name alone, which means nothing in a process that has not loaded the
library. So for multiprocessing's pickler, an op pickles as an attribute of its Library.
"""

from multiprocessing.reduction import ForkingPickler
from types import BuiltinFunctionType
from typing import Any

from .._library import builtins, loaded


def _reduce(function: BuiltinFunctionType) -> Any:
    for library in loaded():
        if library is not builtins and vars(library).get(function.__name__) is function:
            return getattr, (library, function.__name__)
    return function.__reduce__()


def send_ops_with_their_libraries() -> None:
    ForkingPickler.register(BuiltinFunctionType, _reduce)
