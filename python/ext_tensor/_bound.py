"""Bound ops. The runtime holds the weights; a call hands them to the op beside its inputs."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from . import _core, _forms
from ._adapters import adapter_for
from ._library import Library, loaded

Arguments = dict[str, Any]
_by_key: "WeakValueDictionary[str, Bound]" = WeakValueDictionary()
_serials = itertools.count()


class Bound:
    """An op with its attributes and some inputs fixed. Make one with `bind` or `from_bytes`.

    It never changes, so threads may share it, and a copy of it shares its weights.
    """

    __module__ = "ext_tensor"  # which is what pickles will name for ever

    place: str  # of the weights
    inputs: tuple[str, ...]  # those that a call gives, in order

    def __init__(self, handle: object, library: Library) -> None:
        self._handle, self._library = handle, library
        _, name, self.place = _core.bound_describe(handle)
        self._op, self._declaration = getattr(library, name), library._declarations[name]
        self._on_place = {self.place: _core.bound_arguments(handle, self.place)}
        self._in_torch: dict[Any, Arguments] = {}
        self._key = str(next(_serials))  # an int might be traced as a symbol
        _by_key[self._key] = self
        free = [p for p in self._declaration.inputs if p.name not in self._on_place[self.place]]
        self.inputs = tuple(param.name for param in free)
        self._leaders = tuple(param.name for param in free if not param.shape_only)
        self._takes_scalars = self._declaration.pointwise

    @classmethod
    def from_bytes(cls, data: Any, place: object = "cpu") -> "Bound":
        """Restores what `to_bytes` gave. The op's library must be loaded already."""
        handle = _core.bound_restore(
            data if type(data) is bytes else bytes(memoryview(data)), place
        )
        name, op, _ = _core.bound_describe(handle)
        for library in reversed(loaded()):
            if library.name == name and op in library.__all__:
                return cls(handle, library)
        raise RuntimeError(f"the library {name} was loaded from C; pass it to ext_tensor.load too")

    def to_bytes(self) -> bytes:
        """The op's name and what is bound, but no code and no place."""
        return _core.bound_save(self._handle)

    def to(self, place: object) -> "Bound":
        """The same op with its weights on `place`."""
        return Bound(_core.bound_to(self._handle, place), self._library)

    @property
    def arguments(self) -> Arguments:
        """What is bound, by name. The weights are read-only Tensors."""
        return _core.bound_arguments(self._handle, self.place)

    @property
    def dtypes(self) -> dict[str, list[str]]:
        """The dtypes that each input may have, given what is bound."""
        return {name: _core.bound_dtypes(self._handle, name) for name in self.inputs}

    def infer(self, *inputs: Any, **named: Any) -> Any:
        """What a call would give, with a pair (dtype, shape) in place of each tensor.

        A dim may be a name, or a symbol that has arithmetic, such as SymPy's. In a result, one that
        only the kernel knows is None.
        """
        given = self._by_name(inputs, named, self.inputs)
        return _forms.infer(self._declaration, given | self._on_place[self.place], self.place)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        given = self._by_name(inputs, named, (*self.inputs, "out"))
        return self._op(**given, **self._beside(self._leader(given)))

    def _by_name(self, inputs: tuple[Any, ...], named: Arguments, known: Any) -> Arguments:
        given = dict(zip(self.inputs, inputs, strict=False))
        if len(inputs) > len(self.inputs):
            raise self._refusal(f"{len(inputs)} arguments were given")
        for name in named:
            if name in given:
                raise self._refusal(f"{name} is given twice")
            if name not in known:
                is_bound = name in self._on_place[self.place]
                raise self._refusal(
                    f"{name!r} is {'already bound' if is_bound else 'not an input'}"
                )
        return {**given, **named}

    def _refusal(self, problem: str) -> TypeError:
        takes = ", ".join(self.inputs) or "nothing"
        return TypeError(f"{self._declaration.name}: {problem}; this bound op takes {takes}")

    def _leader(self, given: Arguments) -> Any:
        """The input that decides where a call runs. A scalar does so only if it is alone."""
        scalar = None
        for name in self._leaders:
            value = given.get(name)
            value = value[0] if isinstance(value, (list, tuple)) and value else value
            if hasattr(value, "__dlpack__"):
                if not self._is_scalar(value):
                    return value
                scalar = value
        return scalar

    def _is_scalar(self, array: Any) -> bool:
        return self._takes_scalars and getattr(array, "shape", None) == ()

    def _beside(self, leader: Any) -> Arguments:
        if hasattr(leader, "__torch_function__"):
            follows = self._is_scalar(leader) and leader.is_cpu
            device = self.place if follows else leader.device
            share_with_torch(self._key, device)
            return self._in_torch[device]
        place = self.place if leader is None else self._place_beside(leader)
        if place not in self._on_place:
            adapter = adapter_for(type(leader))
            self._on_place[place] = _core.bound_arguments(self._handle, place, adapter)
        return self._on_place[place]

    def _place_beside(self, array: Any) -> str:
        if hasattr(array, "aval"):  # of JAX, which spreads constants from the CPU by itself
            if not hasattr(array, "sharding"):  # a tracer is nowhere
                return self.place
            if array.sharding.num_devices > 1:
                return "cpu"
        place = _core.place_of(array)
        return self.place if place == "cpu" and self._is_scalar(array) else place

    def __copy__(self) -> "Bound":
        return Bound(self._handle, self._library)

    def __deepcopy__(self, memo: object) -> "Bound":
        return self.__copy__()

    def __reduce__(self) -> tuple[object, ...]:
        return Bound.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        bound = (f"{name}={value!r}" for name, value in self._on_place[self.place].items())
        call = f"{self._declaration.name}({', '.join([*self.inputs, *bound])})"
        return f"<ext_tensor.Bound {self._library.name}.{call}>"


def share_with_torch(key: str, device: Any) -> None:
    """Gives a bound op its weights on a device, as tensors that PyTorch can trace.

    torch.compile runs this while tracing, and can pass it only constants: so, not the op itself.
    """
    from . import _torch

    bound = _by_key[key]
    if device not in bound._in_torch:
        arguments = _core.bound_arguments(bound._handle, device, _torch)
        bound._in_torch[device] = {name: _torch.constant(each) for name, each in arguments.items()}
    if _torch.is_capturing(device):  # the graph may outlive the op
        for value in _core.bound_arguments(bound._handle, device, _torch).values():
            for weight in value if isinstance(value, list) else [value]:
                if isinstance(weight, _core.Tensor):
                    _core.keep_for_graph(weight, _torch)


def bind(op: Callable[..., Any], /, **arguments: Any) -> Bound:
    """Fixes an op's attributes, and the inputs that are given, of which it takes its own copy."""
    name = getattr(op, "__name__", "")
    for library in loaded():
        if name in library.__all__ and getattr(library, name) is op:
            declaration = library._declarations[name]
            for unknown in sorted(arguments.keys() - {p.name for p in declaration.arguments}):
                raise TypeError(f"{name}: no argument is named {unknown!r}")
            return Bound(_core.bind(declaration.handle, arguments), library)
    raise TypeError(f"bind takes an op, such as ext_tensor.ops.prelu, but got {op!r}")
