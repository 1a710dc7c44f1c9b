"""Defines each op in PyTorch's dispatcher, and gives it its kernels.

A library's ops go in the namespace `torch.ops.<its name>`. Much of this file is about libraries
that have the same name, as when one is rebuilt and loaded again. The new one then takes over the
namespace. The old one moves to a *spare* namespace, `<name>__<hash of its file>`, so that its
functions keep working.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from .. import _torch_private
from .._core import set_recorder
from .._declaration import Declaration
from .._library import Library, digest_of
from .._torch_private import block_calls, functionalization, unregister, untraced
from . import _autocast, _vmap
from ._autograd.direct import DirectRecorder
from ._autograd.dispatched import DispatchedRecorder
from ._dispatcher_call import Target, call
from ._op import Op
from ._schema import Operator, Wanted, kernel_of, schema_of
from ._shapes import AnyFloat, empty_results
from ._tracing import cache_tag, rewrite

# The schema and the tags of an op and of its variants, by suffix. That of the op itself is "".
Schemas = dict[str, tuple[str, list[Any]]]


@dataclass
class _Definition:
    """An op's name and schemas in one namespace. It can outlast the library that defined it."""

    schemas: Schemas
    overloads: dict[str, Any]  # by suffix too
    # Each is a torch.library.Library. There are two, so that the kernels can be replaced alone.
    defined_in: Any
    kernels_in: Any = None

    def drop_kernels(self) -> None:
        if self.kernels_in:
            unregister(self.kernels_in)
        self.kernels_in = None


class _Registered:
    """An op of one loaded library. It lasts while the library moves between namespaces."""

    def __init__(self, library: Library, declaration: Declaration) -> None:
        self.op = Op(library, declaration)
        self.recorder = DispatchedRecorder(self.op)
        # One Target. It is in a list so that torch.compile notices when it is replaced.
        self.target: list[Target] = []


_lock = threading.RLock()
_registered: dict[Library, list[_Registered]] = {}
_library_in: dict[str, Library] = {}  # by namespace
_definitions: dict[str, dict[str, _Definition]] = {}  # by namespace and op

Library._dispatch = untraced(Library._dispatch)  # type: ignore[method-assign]


def register(library: Library) -> None:
    """Gives a library its name in torch.ops, or a spare one if that name is taken or ambiguous."""
    with _lock:
        name, earlier = library.name, _library_in.get(library.name)
        if earlier is library and not library._ambiguities:
            return
        if earlier:
            _install(earlier, _spare_namespace(earlier))
        if not library._ambiguities and _can_take_its_name(library):
            _install(library, name)
        else:
            _library_in.pop(name, None)
            spare = _spare_namespace(library)
            _install(library, spare)
            why = f"torch.ops.{name} is taken, so these ops are in torch.ops.{spare}"
            for op, definition in _definitions.get(name, {}).items():
                _refuse_calls(definition, name, library._ambiguities.get(op, why))
            if not library._ambiguities:
                warnings.warn(why, stacklevel=4)
        if earlier and any(registered.op.was_traced for registered in _registered[earlier]):
            torch.compiler.reset()  # compiled code calls ops by name


def _spare_namespace(library: Library) -> str:
    """It comes from the file's hash. An exported program may hold this name, so in another process
    it must not stand for other code."""
    namespace = f"{library.name}__{str(library._digest)[:12]}"
    while _library_in.get(namespace, library) is not library:  # a copy of the same file
        namespace += "_"
    return namespace


def _can_take_its_name(library: Library) -> bool:
    """Not if PyTorch or another package uses the name, or if an op of ours there would need a new
    schema and can't be removed."""
    if ours := _definitions.get(library.name):
        ops = [op for op in library._declarations.values() if op.name in ours]
        return bool(block_calls) or all(ours[op.name].schemas == _schemas_of(op) for op in ops)
    namespace = getattr(torch.ops, library.name)
    is_plain = type(namespace) is type(torch.ops.aten) and library.name != "prim"
    return is_plain and not any(hasattr(namespace, name) for name in library.__all__)


def _install(library: Library, namespace: str) -> None:
    """Makes a namespace hold the ops of this library, in place of any that it held."""
    is_new = library not in _registered
    if is_new:
        _registered[library] = [
            _Registered(library, each) for each in library._declarations.values()
        ]
    definitions = _definitions.setdefault(namespace, {})
    for name, definition in list(definitions.items()):
        op = library._declarations.get(name)
        # An op whose schema is unchanged stays defined, so that its overload keeps working.
        if (not op or definition.schemas != _schemas_of(op)) and _remove(definition, namespace):
            del definitions[name]
    for registered in _registered[library]:
        name = registered.op.declaration.name
        if name not in definitions:
            definitions[name] = _define(registered.op.declaration, namespace)
        _give_kernels(registered, definitions[name], namespace)
    _library_in[namespace] = library
    cache_tag.note(namespace, library._digest or digest_of(library.path))
    if is_new:
        for registered in _registered[library]:
            _connect_function(library, registered)


def _connect_function(library: Library, registered: _Registered) -> None:
    """Tells the op's builtin function, and torch.compile, how to reach the dispatcher."""
    op, target = registered.op, registered.target

    def through_dispatcher(*args: Any, **keywords: Any) -> Any:
        return call(target[0], args, keywords)

    torch.compiler.substitute_in_graph(op.function)(through_dispatcher)
    library._in_torch[op.declaration.name] = through_dispatcher
    if op.gradient and _torch_private.is_below_autograd:
        defaults = tuple(param.default for param in op.declaration.arguments)
        set_recorder(op.function, DirectRecorder(op).record, defaults)


def _schemas_of(op: Declaration) -> Schemas:
    tags = [torch.Tag.pt2_compliant_tag]
    if not op.deterministic:
        tags.append(torch.Tag.nondeterministic_bitwise)
    if any(param.is_open for param in op.outputs):
        tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
    others = rewrite.variants_of(op).items()
    return {"": (schema_of(op), tags)} | {k: (text, tags + own) for k, (text, own) in others}


def _fragment(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(op: Declaration, namespace: str) -> _Definition:
    schemas, fragment = _schemas_of(op), _fragment(namespace)
    for text, tags in schemas.values():
        fragment.define(text, tags=tags)
    ops = getattr(torch.ops, namespace)
    return _Definition(schemas, {k: getattr(ops, op.name + k).default for k in schemas}, fragment)


def _give_kernels(registered: _Registered, definition: _Definition, namespace: str) -> None:
    """Makes a definition, and its variants, run this op in place of any that it ran before."""
    op, declaration = registered.op, registered.op.declaration
    params, outputs = tuple(declaration.arguments), tuple(declaration.outputs)
    op.operator = Operator(declaration.name, definition.overloads[""], params, outputs)
    op.variants = {suffix: each for suffix, each in definition.overloads.items() if suffix}
    records_early = op.outputs and not op.mutates and not _torch_private.node_kind.suits_transforms

    # A function, as torch.compile does not accept a bound method here.
    def record(arguments: list[Any], wanted: Wanted) -> list[Any]:
        return registered.recorder.before_dispatcher(arguments, wanted)

    registered.target[:] = [
        Target(
            op.operator,
            tuple(param.name for param in op.inputs if op.planner.may_keep(param.name)),
            op.mutates and not functionalization,
            record if records_early else None,
        )
    ]
    definition.drop_kernels()
    definition.kernels_in = library = _fragment(namespace)
    _add_own_kernels(registered, library)
    for overload in op.variants.values():
        library.impl(
            overload, rewrite.variant_kernel_of(op, op.compute, float), "CompositeExplicitAutograd"
        )
        library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        fake = rewrite.variant_kernel_of(op, partial(_fake, op), lambda _: AnyFloat())
        torch.library.register_fake(overload, fake, lib=library)


def _add_own_kernels(registered: _Registered, library: Any) -> None:
    """The kernels of the op itself, one for each feature of PyTorch."""
    op, operator = registered.op, registered.op.operator
    library.impl(operator.name, op.run, "CompositeExplicitAutograd")
    library.impl(operator.name, registered.recorder.kernel, "Autograd", with_keyset=True)
    for key in "AutocastCPU", "AutocastCUDA":
        library.impl(
            operator.name, kernel_of(operator, partial(_autocast.invoke_autocast, op)), key
        )
    # PyTorch's fallbacks for these keys expect an op that writes in place to return that tensor.
    for key in ("Conjugate", "Negative") if op.mutates else ():
        library.impl(operator.name, torch.library.fallthrough_kernel, key)
    torch.library.register_fake(
        operator.overload, kernel_of(operator, partial(_fake, op)), lib=library
    )
    batch = partial(_vmap.batch, op.declaration, operator)
    torch.library.register_vmap(operator.overload, batch, lib=library)  # type: ignore[no-untyped-call]
    if torch.distributed.is_available():
        from ._dtensor.kernel import register_for_dtensors

        register_for_dtensors(op, library)
    if functionalization:
        torch.library.register_torch_dispatch(
            operator.overload, functionalization.mode, rewrite.rule_for(op), lib=library
        )


def _fake(op: Op, arguments: list[Any], wanted: Wanted) -> list[Any]:
    """The kernel for fake and meta tensors. Every trace of an op runs it before compiling."""
    op.was_traced = True
    cache_tag.refresh()
    return empty_results(op.declaration, arguments, wanted)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(message)

    return refuse


def _refuse_calls(definition: _Definition, namespace: str, message: str) -> None:
    """Replaces an op's kernels by one that raises the message."""
    definition.drop_kernels()
    definition.kernels_in = _fragment(namespace)
    for overload in definition.overloads.values():
        definition.kernels_in.impl(overload, _refusal(message), "CompositeImplicitAutograd")


def _remove(definition: _Definition, namespace: str) -> bool:
    """Removes an op from the dispatcher. If it can't, it makes the op raise, and returns False."""
    name = definition.overloads[""].name()
    message = f"{name} was declared anew or removed; look it up in torch.ops again"
    if not block_calls:
        _refuse_calls(definition, namespace, message)
        return False
    for overload in definition.overloads.values():
        block_calls(overload, _refusal(message))
    definition.drop_kernels()
    unregister(definition.defined_in)
    return True
