"""Bound ops: an op with its attributes and weights fixed, like a layer of a model.

The runtime owns the weights. A call here adds them to the caller's inputs, on the device where
those are, and then calls the op in the usual way.
"""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from . import _core, _forms
from ._adapters import adapter_for
from ._library import Library, loaded

Arguments = dict[str, Any]
# Every live Bound, by a constant that torch.compile can pass; see `share_with_torch`.
_by_key: "WeakValueDictionary[str, Bound]" = WeakValueDictionary()
_serials = itertools.count()


class Bound:
    """An op with its attributes and some of its inputs fixed. Make one with `bind` or `from_bytes`.

    Call it with the remaining inputs, whose names are in `inputs`. `place` is where its weights
    are. It never changes, so threads may share it, and a copy of it shares its weights.
    """

    __module__ = "ext_tensor"  # saved pickles name this, so it must not change

    place: str  # of the weights
    inputs: tuple[str, ...]  # those that a call gives, in order

    def __init__(self, handle: object, library: Library) -> None:
        self._handle, self._library = handle, library
        _, name, self.place = _core.bound_describe(handle)
        self._op, self._declaration = getattr(library, name), library._declarations[name]
        # The bound arguments by place, and as PyTorch's tensors by device. Calls add to both.
        self._arguments_on = {self.place: _core.bound_arguments(handle, self.place)}
        self._in_torch: dict[Any, Arguments] = {}
        self._key = str(next(_serials))  # a str, as torch.compile may make an int symbolic
        _by_key[self._key] = self
        unbound = [
            p for p in self._declaration.inputs if p.name not in self._arguments_on[self.place]
        ]
        self.inputs = tuple(param.name for param in unbound)
        self._placing_inputs = tuple(param.name for param in unbound if not param.shape_only)
        self._takes_scalars = self._declaration.pointwise

    @classmethod
    def from_bytes(cls, data: Any, place: object = "cpu") -> "Bound":
        """Restores what `to_bytes` gave, with its weights on `place`. Load its library first."""
        handle = _core.bound_restore(
            data if type(data) is bytes else bytes(memoryview(data)), place
        )
        name, op, _ = _core.bound_describe(handle)
        for library in reversed(loaded()):
            if library.name == name and op in library.__all__:
                return cls(handle, library)
        raise RuntimeError(f"the library {name} was loaded from C; pass it to ext_tensor.load too")

    def to_bytes(self) -> bytes:
        """Saves the op's name and what is bound. The bytes hold no code, and name no place."""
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
        """Works out the dtypes and shapes of a call's results, without running it.

        Each tensor, given or returned, is a pair (dtype, shape):

            layer.infer(("float32", ("batch", 8)))  # ("float32", ("batch", 8))

        A dim may be a name, or a symbol that has arithmetic, such as SymPy's. In a result, a dim
        that only the kernel can tell is None.
        """
        given = self._given_by_name(inputs, named, self.inputs)
        return _forms.infer(self._declaration, given | self._arguments_on[self.place], self.place)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Runs the op on the remaining inputs, by position or by name. It also takes `out=`."""
        given = self._given_by_name(inputs, named, (*self.inputs, "out"))
        return self._op(**given, **self._bound_arguments_for(self._placing_input(given)))

    def _given_by_name(self, inputs: tuple[Any, ...], named: Arguments, known: Any) -> Arguments:
        given = dict(zip(self.inputs, inputs, strict=False))
        if len(inputs) > len(self.inputs):
            raise self._argument_error(f"{len(inputs)} arguments were given")
        for name in named:
            if name in given:
                raise self._argument_error(f"{name} is given twice")
            if name not in known:
                is_bound = name in self._arguments_on[self.place]
                raise self._argument_error(
                    f"{name!r} is {'already bound' if is_bound else 'not an input'}"
                )
        return {**given, **named}

    def _argument_error(self, problem: str) -> TypeError:
        takes = ", ".join(self.inputs) or "nothing"
        return TypeError(f"{self._declaration.name}: {problem}; this bound op takes {takes}")

    def _placing_input(self, given: Arguments) -> Any:
        """The array that decides where a call runs: the first, but a scalar only if all are."""
        scalar = None
        for name in self._placing_inputs:
            value = given.get(name)
            value = value[0] if isinstance(value, (list, tuple)) and value else value
            if hasattr(value, "__dlpack__"):
                if not self._is_scalar(value):
                    return value
                scalar = value
        return scalar

    def _is_scalar(self, array: Any) -> bool:
        return self._takes_scalars and getattr(array, "shape", None) == ()

    def _bound_arguments_for(self, placing_input: Any) -> Arguments:
        """The bound arguments, with the weights on the device where the call runs."""
        if hasattr(placing_input, "__torch_function__"):
            goes_to_weights = self._is_scalar(placing_input) and placing_input.is_cpu
            device = self.place if goes_to_weights else placing_input.device
            share_with_torch(self._key, device)
            return self._in_torch[device]
        place = self.place if placing_input is None else self._place_for(placing_input)
        if place not in self._arguments_on:
            adapter = adapter_for(type(placing_input))
            self._arguments_on[place] = _core.bound_arguments(self._handle, place, adapter)
        return self._arguments_on[place]

    def _place_for(self, array: Any) -> str:
        if hasattr(array, "aval"):  # a JAX array
            if not hasattr(array, "sharding"):  # a tracer, which has no device
                return self.place
            if array.sharding.num_devices > 1:  # JAX copies a constant from the CPU to each of them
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
        bound = (f"{name}={value!r}" for name, value in self._arguments_on[self.place].items())
        call = f"{self._declaration.name}({', '.join([*self.inputs, *bound])})"
        return f"<ext_tensor.Bound {self._library.name}.{call}>"


def share_with_torch(key: str, device: Any) -> None:
    """Puts a bound op's weights on a device, as tensors that PyTorch can trace, in its `_in_torch`.

    torch.compile runs this while it traces, and can pass it only constants. That is why it takes
    the op's key, and not the op.
    """
    from . import _torch

    bound = _by_key[key]
    if device not in bound._in_torch:
        arguments = _core.bound_arguments(bound._handle, device, _torch)
        bound._in_torch[device] = {name: _torch.constant(each) for name, each in arguments.items()}
    if _torch.is_capturing(device):  # the CUDA graph may outlive the op
        for value in _core.bound_arguments(bound._handle, device, _torch).values():
            for weight in value if isinstance(value, list) else [value]:
                if isinstance(weight, _core.Tensor):
                    _core.keep_for_graph(weight, _torch)


def bind(op: Callable[..., Any], /, **arguments: Any) -> Bound:
    """Fixes an op's attributes and some of its inputs, and gives a `Bound` that takes the rest.

        layer = ext_tensor.bind(ext_tensor.ops.prelu, alpha=alpha, mode="channel")
        y = layer(x)

    It takes its own copy of the tensors that are given, which are called its weights.
    """
    name = getattr(op, "__name__", "")
    for library in loaded():
        if name in library.__all__ and getattr(library, name) is op:
            declaration = library._declarations[name]
            for unknown in sorted(arguments.keys() - {p.name for p in declaration.arguments}):
                raise TypeError(f"{name}: no argument is named {unknown!r}")
            return Bound(_core.bind(declaration.handle, arguments), library)
    raise TypeError(f"bind takes an op, such as ext_tensor.ops.prelu, but got {op!r}")
