"""Defines each op in PyTorch's dispatcher, and gives it its kernels."""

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
from .._torch_private import disarm, functionalization, untraced, withdraw
from . import _autocast, _vmap
from ._autograd.direct import PlainRecorder
from ._autograd.dispatched import Recorder
from ._dispatcher_call import Target, call
from ._op import Op
from ._schema import Operator, Wanted, kernel_of, schema_of
from ._shapes import AnyFloat, empty_results
from ._tracing import cache_tag, rewrite

# A schema and its tags, by the suffix of each variant. The op itself has "".
Schemas = dict[str, tuple[str, list[Any]]]


@dataclass
class _Definition:
    schemas: Schemas
    overloads: dict[str, Any]  # likewise
    defined_in: Any  # two of torch.library.Library, so that the kernels can go alone
    kernels_in: Any = None

    def drop_kernels(self) -> None:
        if self.kernels_in:
            withdraw(self.kernels_in)
        self.kernels_in = None


class _Entry:
    """An op of one version of a library, under whichever name that has."""

    def __init__(self, library: Library, declaration: Declaration) -> None:
        self.op = Op(library, declaration)
        self.recorder = Recorder(self.op)
        self.target: list[Target] = []  # one, in a list that torch.compile can see change


_lock = threading.RLock()
_entries: dict[Library, list[_Entry]] = {}
_holders: dict[str, Library] = {}  # by namespace
_definitions: dict[str, dict[str, _Definition]] = {}  # by namespace and op

Library._dispatch = untraced(Library._dispatch)  # type: ignore[method-assign]


def register(library: Library) -> None:
    """Gives a library its name in torch.ops. The one that had it lives on under a spare name."""
    with _lock:
        name, earlier = library.name, _holders.get(library.name)
        if earlier is library and not library._ambiguities:
            return
        if earlier:
            _install(earlier, _spare_namespace(earlier))
        if not library._ambiguities and _can_take_its_name(library):
            _install(library, name)
        else:
            _holders.pop(name, None)
            spare = _spare_namespace(library)
            _install(library, spare)
            why = f"torch.ops.{name} is taken, so these ops are in torch.ops.{spare}"
            for op, definition in _definitions.get(name, {}).items():
                _refuse_calls(definition, name, library._ambiguities.get(op, why))
            if not library._ambiguities:
                warnings.warn(why, stacklevel=4)
        if earlier and any(entry.op.was_traced for entry in _entries[earlier]):
            torch.compiler.reset()  # compiled code calls ops by name


def _spare_namespace(library: Library) -> str:
    """An exported program may hold it, so it must mean no other code in another process."""
    namespace = f"{library.name}__{str(library._digest)[:12]}"
    while _holders.get(namespace, library) is not library:  # a copy of the same file
        namespace += "_"
    return namespace


def _can_take_its_name(library: Library) -> bool:
    if ours := _definitions.get(library.name):
        ops = [op for op in library._declarations.values() if op.name in ours]
        return bool(disarm) or all(ours[op.name].schemas == _schemas_of(op) for op in ops)
    namespace = getattr(torch.ops, library.name)
    is_plain = type(namespace) is type(torch.ops.aten) and library.name != "prim"
    return is_plain and not any(hasattr(namespace, name) for name in library.__all__)


def _install(library: Library, namespace: str) -> None:
    is_new = library not in _entries
    if is_new:
        _entries[library] = [_Entry(library, each) for each in library._declarations.values()]
    definitions = _definitions.setdefault(namespace, {})
    for name, definition in list(definitions.items()):
        op = library._declarations.get(name)
        # One whose schema is the same stays, so that those who hold its overload can go on.
        if (not op or definition.schemas != _schemas_of(op)) and _remove(definition, namespace):
            del definitions[name]
    for entry in _entries[library]:
        name = entry.op.declaration.name
        if name not in definitions:
            definitions[name] = _define(entry.op.declaration, namespace)
        _give_kernels(entry, definitions[name], namespace)
    _holders[namespace] = library
    cache_tag.note(namespace, library._digest or digest_of(library.path))
    if is_new:
        for entry in _entries[library]:
            _take_calls(library, entry)


def _take_calls(library: Library, entry: _Entry) -> None:
    op, target = entry.op, entry.target

    def through_dispatcher(*args: Any, **keywords: Any) -> Any:
        return call(target[0], args, keywords)

    torch.compiler.substitute_in_graph(op.function)(through_dispatcher)
    library._in_torch[op.declaration.name] = through_dispatcher
    if op.gradient and _torch_private.is_below_autograd:
        defaults = tuple(param.default for param in op.declaration.arguments)
        set_recorder(op.function, PlainRecorder(op).record, defaults)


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


def _give_kernels(entry: _Entry, definition: _Definition, namespace: str) -> None:
    op, declaration = entry.op, entry.op.declaration
    params, outputs = tuple(declaration.arguments), tuple(declaration.outputs)
    op.operator = Operator(declaration.name, definition.overloads[""], params, outputs)
    op.variants = {suffix: each for suffix, each in definition.overloads.items() if suffix}
    records_early = op.outputs and not op.mutates and not _torch_private.node_kind.suits_transforms

    def record(arguments: list[Any], wanted: Wanted) -> list[Any]:  # torch.compile takes no method
        return entry.recorder.before_dispatcher(arguments, wanted)

    entry.target[:] = [
        Target(
            op.operator,
            tuple(param.name for param in op.inputs if op.planner.may_keep(param.name)),
            op.mutates and not functionalization,
            record if records_early else None,
        )
    ]
    definition.drop_kernels()
    definition.kernels_in = library = _fragment(namespace)
    _add_default_kernels(entry, library)
    for overload in op.variants.values():
        library.impl(
            overload, rewrite.kernel_of(op, op.compute, float), "CompositeExplicitAutograd"
        )
        library.impl(overload, torch.library.fallthrough_kernel, "Autograd")
        fake = rewrite.kernel_of(op, partial(_fake, op), lambda _: AnyFloat())
        torch.library.register_fake(overload, fake, lib=library)


def _add_default_kernels(entry: _Entry, library: Any) -> None:
    op, operator = entry.op, entry.op.operator
    library.impl(operator.name, op.run, "CompositeExplicitAutograd")
    library.impl(operator.name, entry.recorder.kernel, "Autograd", with_keyset=True)
    for key in "AutocastCPU", "AutocastCUDA":
        library.impl(operator.name, kernel_of(operator, partial(_autocast.run, op)), key)
    for key in ("Conjugate", "Negative") if op.mutates else ():  # PyTorch's own need a result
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
    """Every trace of an op comes by here before it is compiled."""
    op.was_traced = True
    cache_tag.refresh()
    return empty_results(op.declaration, arguments, wanted)


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(message)

    return refuse


def _refuse_calls(definition: _Definition, namespace: str, message: str) -> None:
    definition.drop_kernels()
    definition.kernels_in = _fragment(namespace)
    for overload in definition.overloads.values():
        definition.kernels_in.impl(overload, _refusal(message), "CompositeImplicitAutograd")


def _remove(definition: _Definition, namespace: str) -> bool:
    """False if the op has to stay, and only refuses its calls."""
    name = definition.overloads[""].name()
    message = f"{name} was declared anew or removed; look it up in torch.ops again"
    if not disarm:
        _refuse_calls(definition, namespace, message)
        return False
    for overload in definition.overloads.values():
        disarm(overload, _refusal(message))
    definition.drop_kernels()
    withdraw(definition.defined_in)
    return True
