"""Defines each op in PyTorch's dispatcher, and gives it its kernels."""

import itertools
import threading
import warnings
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch._C import DispatchKey, DispatchKeySet

from .. import _core
from .._declaration import Declaration
from .._library import Library, digest_of
from . import _autocast, _autograd, _cache_tag, _vmap
from ._call import call
from ._schema import Operator, Wanted, as_list, invoke, kernel_of, schema_of
from ._shapes import empty_results

_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)


class Op:
    """An op of one version of a library. Its name in the dispatcher changes if that is replaced."""

    operator: Operator
    gradient: "Op | None" = None
    is_gradient = False

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.inputs = declaration.inputs
        self.mutates = any(param.mutated for param in self.inputs)
        self.node = _autograd.node_for(declaration.name)
        self.direct = _core.function_of(declaration.handle, __name__, "", None)
        self.traced: list[Operator] = []  # `operator` again, where torch.compile can read it

    def run(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        out: Any = wanted and [
            (want and None) if isinstance(want, bool) else [each and None for each in want]
            for want in wanted
        ]
        keywords = {"out": out[0] if len(out) == 1 else tuple(out)} if out else {}
        results = as_list(self.operator, self.direct(*arguments, **keywords))
        if any(isinstance(each, torch.Tensor) for each in arguments):
            return results
        # With no tensor to take after, they are our own.
        return [
            param.map(_from_ours, each)
            for param, each in zip(self.operator.outputs, results, strict=True)
        ]

    def fake(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        _cache_tag.refresh()
        return empty_results(self.declaration, arguments, wanted)

    def autocast(self, arguments: list[Any], wanted: Wanted) -> list[Any]:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return invoke(self.operator, _autocast.widen(self.declaration, arguments), wanted)


def _from_ours(result: Any) -> Any:
    return torch.from_dlpack(result) if isinstance(result, _core.Tensor) else result  # type: ignore[attr-defined]


class _Definition(NamedTuple):
    schema: tuple[str, list[Any]]  # with its tags
    overload: Any
    defined_in: torch.library.Library
    kernels_in: torch.library.Library


_lock = threading.RLock()
_ops: dict[Library, list[Op]] = {}
_holders: dict[str, Library] = {}  # by namespace
_definitions: dict[str, dict[str, _Definition]] = {}  # by namespace and op
_spare_numbers = itertools.count(1)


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
        if earlier:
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
    ops = {name: Op(declaration) for name, declaration in library._declarations.items()}
    for name, op in ops.items():  # shorter names need not come first
        op.is_gradient = name.endswith("_grad") and name.removesuffix("_grad") in ops
        op.gradient = None if op.is_gradient else ops.get(name + "_grad")
    return list(ops.values())


def _take_calls(library: Library, op: Op) -> None:
    traced = op.traced

    def through_dispatcher(*args: Any, **keywords: Any) -> Any:
        return call(traced[0], args, keywords)

    name = op.declaration.name
    torch.compiler.substitute_in_graph(getattr(library, name))(through_dispatcher)
    library._in_torch[name] = torch.compiler.disable(through_dispatcher)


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
        earlier.kernels_in._destroy()  # type: ignore[no-untyped-call]
        defined_in = earlier.defined_in
    else:
        if earlier:
            _remove(earlier)
        defined_in = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
        defined_in.define(schema[0], tags=schema[1])  # type: ignore[no-untyped-call]
    overload = getattr(getattr(torch.ops, namespace), declaration.name).default
    op.operator = Operator(
        declaration.name, overload, tuple(declaration.arguments), tuple(declaration.outputs)
    )
    op.traced[:] = [op.operator]
    return _Definition(schema, overload, defined_in, _add_kernels(op, namespace))


def _add_kernels(op: Op, namespace: str) -> torch.library.Library:
    operator, untraced = op.operator, torch.compiler.disable
    kernels: Any = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    kernels.impl(operator.name, untraced(kernel_of(operator, op.run)), "CompositeExplicitAutograd")
    kernels.impl(
        operator.name, untraced(partial(_autograd.kernel, op)), "Autograd", with_keyset=True
    )
    for key in "AutocastCPU", "AutocastCUDA":
        kernels.impl(operator.name, untraced(kernel_of(operator, op.autocast)), key)
    for key in ("Conjugate", "Negative") if op.mutates else ():  # PyTorch's own need a result
        kernels.impl(operator.name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(operator.overload, kernel_of(operator, op.fake), lib=kernels)
    torch.library.register_vmap(
        operator.overload, partial(_vmap.batch, op.declaration, operator), lib=kernels
    )  # type: ignore[no-untyped-call]
    return kernels  # type: ignore[no-any-return]


def _remove(definition: _Definition) -> None:
    name = definition.overload.name()

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"{name} was declared anew or removed; look it up in torch.ops again")

    # PyTorch would let those who hold these call into freed memory.
    definition.overload._op = definition.overload.overloadpacket._op = refuse
    definition.kernels_in._destroy()  # type: ignore[no-untyped-call]
    definition.defined_in._destroy()  # type: ignore[no-untyped-call]
