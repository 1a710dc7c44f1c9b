"""Labels, which name the single tensors of a call: "x", or "tables[2]" for an entry of a list."""

from collections.abc import Callable, Iterator
from typing import Any

from .._declaration import Param

NOT_IN_A_LIST = -1  # as an entry's index


def label_of(name: str, entry: int) -> str:
    return name if entry == NOT_IN_A_LIST else f"{name}[{entry}]"


def param_name_of(label: str) -> str:
    return label.partition("[")[0]


def entries(param: Param, argument: Any) -> Iterator[tuple[str, Any]]:
    """The label and value of an argument, or of each entry if it is a list. None is left out."""
    is_list = param.is_list and argument is not None
    listed = enumerate(argument) if is_list else [(NOT_IN_A_LIST, argument)]
    return ((label_of(param.name, k), each) for k, each in listed if each is not None)


def map_entries(param: Param, argument: Any, function: Callable[[str, Any], Any]) -> Any:
    """The argument, with each of its entries replaced by `function(label, entry)`."""
    mapped = [function(label, each) for label, each in entries(param, argument)]
    return None if argument is None else mapped if param.is_list else mapped[0]
