"""Defines each op in PyTorch's dispatcher, and gives it its kernels."""

import itertools
import threading
import warnings
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from .._core import set_recorder
from .._declaration import Declaration
from .._library import Library, digest_of
from . import _autocast, _autograd, _cache_tag, _inductor, _onnx, _vmap
from ._call import call
from ._op import Op
from ._schema import Operator, Wanted, kernel_of, schema_of
from ._shapes import empty_results
from ._untraced import untraced


class _Definition(NamedTuple):
    schema: tuple[str, list[Any]]  # with its tags
    overload: Any
    defined_in: Any  # two of torch.library.Library, so that the kernels can go alone
    kernels_in: Any


_lock = threading.RLock()
_ops: dict[Library, list[Op]] = {}
_holders: dict[str, Library] = {}  # by namespace
_definitions: dict[str, dict[str, _Definition]] = {}  # by namespace and op
_spare_numbers = itertools.count(1)

untraced(Library._dispatch)


def register(library: Library) -> None:
    """Gives a library its name in torch.ops. The one that had it lives on under a spare name."""
    with _lock:
        earlier = _holders.get(library.name)
        if earlier is library:
            return
        if earlier:
            _install(earlier, _spare_namespace(earlier))
        if earlier or _is_free(library):
            _install(library, library.name)
        else:
            _install(library, spare := _spare_namespace(library))
            warnings.warn(
                f"torch.ops.{library.name} is taken, so these ops are in torch.ops.{spare}",
                stacklevel=3,
            )
        if earlier and any(op.was_traced for op in _ops[earlier]):
            torch.compiler.reset()  # compiled code calls ops by name


def _spare_namespace(library: Library) -> str:
    return f"{library.name}__{next(_spare_numbers)}"


def _is_free(library: Library) -> bool:
    namespace = getattr(torch.ops, library.name)
    is_plain = type(namespace) is type(torch.ops.aten) and library.name != "prim"
    return is_plain and not any(hasattr(namespace, name) for name in library.__all__)


def _install(library: Library, namespace: str) -> None:
    is_new = library not in _ops
    if is_new:
        _ops[library] = _ops_of(library)
    earlier = _definitions.get(namespace, {})
    _definitions[namespace] = {
        op.declaration.name: _define(op, namespace, earlier.pop(op.declaration.name, None))
        for op in _ops[library]
    }
    for gone in earlier.values():
        _remove(gone)
    _holders[namespace] = library
    _cache_tag.note(namespace, library._digest or digest_of(library.path))
    if is_new:
        for op in _ops[library]:
            _take_calls(library, op)


def _ops_of(library: Library) -> list[Op]:
    ops = {
        name: Op(library.name, each, getattr(library, name))
        for name, each in library._declarations.items()
    }
    for name, op in ops.items():
        op.gradient = None if op.declaration.is_gradient else ops.get(name + "_grad")
    return list(ops.values())


def _take_calls(library: Library, op: Op) -> None:
    traced = op.traced

    def through_dispatcher(*args: Any, **keywords: Any) -> Any:
        return call(traced[0], args, keywords)

    torch.compiler.substitute_in_graph(op.function)(through_dispatcher)
    library._in_torch[op.declaration.name] = through_dispatcher
    if op.gradient:
        set_recorder(op.function, _autograd.recorder_for(op))


def _tags(op: Declaration) -> list[Any]:
    tags = [torch.Tag.pt2_compliant_tag]
    if not op.deterministic:
        tags.append(torch.Tag.nondeterministic_bitwise)
    if any(param.is_open for param in op.outputs):
        tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
    return tags


def _define(op: Op, namespace: str, earlier: _Definition | None) -> _Definition:
    declaration = op.declaration
    schema = schema_of(declaration), _tags(declaration)
    if earlier and earlier.schema == schema:  # so that those who hold the overload can go on
        earlier.kernels_in._destroy()
        defined_in = earlier.defined_in
    else:
        if earlier:
            _remove(earlier)
        defined_in = _fragment(namespace)
        defined_in.define(schema[0], tags=schema[1])
    overload = getattr(getattr(torch.ops, namespace), declaration.name).default
    op.operator = Operator(
        declaration.name, overload, tuple(declaration.arguments), tuple(declaration.outputs)
    )
    op.traced[:] = [op.operator]
    return _Definition(schema, overload, defined_in, _add_kernels(op, namespace))


def _add_kernels(op: Op, namespace: str) -> Any:
    operator, library = op.operator, _fragment(namespace)
    library.impl(operator.name, op.run, "CompositeExplicitAutograd")
    library.impl(operator.name, _autograd.kernel_for(op), "Autograd", with_keyset=True)
    for key in "AutocastCPU", "AutocastCUDA":
        library.impl(operator.name, kernel_of(operator, partial(_autocast.run, op)), key)
    for key in ("Conjugate", "Negative") if op.mutates else ():  # PyTorch's own need a result
        library.impl(operator.name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(
        operator.overload, kernel_of(operator, partial(_fake, op)), lib=library
    )
    batch = partial(_vmap.batch, op.declaration, operator)
    torch.library.register_vmap(operator.overload, batch, lib=library)  # type: ignore[no-untyped-call]
    _onnx.add_rule(op.declaration, operator, op.library_name, library)
    return library


def _fragment(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]


def _fake(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """Every trace of an op comes by here before it is compiled."""
    op.was_traced = True
    _cache_tag.refresh()
    if op.mutates:
        _inductor.keep_storage_offsets()
    return empty_results(op.declaration, arguments, wanted)


def _remove(definition: _Definition) -> None:
    name = definition.overload.name()

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"{name} was declared anew or removed; look it up in torch.ops again")

    # PyTorch would let those who hold these call into freed memory.
    definition.overload._op = definition.overload.overloadpacket._op = refuse
    definition.kernels_in._destroy()
    definition.defined_in._destroy()
