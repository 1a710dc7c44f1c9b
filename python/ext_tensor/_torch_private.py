"""Every private name of PyTorch's that we use, each with a fallback that uses only public ones.

The private ways are quicker, or can do more. They are taken only on the releases that we have
tested, and only where the name still exists. No other file may use a private name.

Most definitions here have the form `name = _either(find_private, fallback)`. docs/pytorch.md lists
what a user notices of the fallbacks.
"""

import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

T = TypeVar("T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

OLDEST, NEWEST_TESTED = (2, 10), (2, 16)
RELEASE = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))  # of 2.10.0a0+nv25.12 too
if RELEASE < OLDEST:
    raise RuntimeError(f"ext_tensor needs PyTorch 2.10 or later, but this is {torch.__version__}")

_MISSING = AttributeError, ImportError, OSError, RuntimeError, TypeError
_C: Any = torch._C


def _either(find_private: Callable[[], T], public: T) -> T:
    """What `find_private` returns, or else `public`. So that a missing name shows now and not in a
    later call, `find_private` must look up every name that its result will use."""
    if RELEASE <= NEWEST_TESTED:
        with suppress(*_MISSING):
            return find_private()
    return public


# ---- For a call that skips the dispatcher. Each public form costs as much as a small op. ----


def _empty(device: str, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


empty_on_cpu = _either(lambda: _C._dynamo.guards._empty_strided_cpu, partial(_empty, "cpu"))
empty_on_current_gpu = _either(
    lambda: _C._dynamo.guards._empty_strided_cuda, partial(_empty, "cuda")
)
current_gpu = _either(lambda: _C._cuda_getDevice, torch.cuda.current_device)
increment_versions = _either(lambda: _C._increment_version, torch.autograd.graph.increment_version)
is_autocasting: Callable[[], bool] = _either(
    lambda: _C._is_any_autocast_enabled,
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)

# An event of the profiler, from a name and the inputs. The public form takes no inputs.
profiler_event: Callable[[str, list[Any]], AbstractContextManager[Any]] = _either(
    lambda: _C._profiler._RecordFunctionFast, lambda name, _: torch.profiler.record_function(name)
)

# A tensor can have a tangent only while forward_ad_state[dual_level] is 0 or more. If that key is
# missing, every tensor is asked whether it has one.
dual_level = "_current_level"
forward_ad_state: dict[str, Any] = _either(lambda: vars(forward_ad), {})

_IMPL_BYTES = 208  # c10 asserts that a TensorImpl is no larger
_CPP_FUNCTIONS = (  # mangled, in the order in which torch_native.c takes them. None throws.
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
    "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv",
    "_ZN2at4impl27torch_function_mode_enabledEv",
    "_ZN3c108GradMode10is_enabledEv",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN5torch8profiler4impl15profilerEnabledEv",
)


def _key_set(*names: str) -> int:
    """A set of dispatch keys, as its 64 bits."""
    return sum(_C.DispatchKeySet(_C._dispatch_key_parse(name)).raw_repr() for name in names)


def _word_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _probe_layout(example: Tensor) -> tuple[Any, ...] | None:
    """Finds where a tensor's Python object points to its TensorImpl, and where that holds its
    dispatch keys, by comparing an example's memory with what PyTorch reports of it."""
    with _C.DisableTorchFunction():
        impl, own_keys = example._cdata, _C._dispatch_keys(example).raw_repr()
    intercepting = "Tracer", "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"
    keys = [int(_C._dispatch_key_parse(name)) for name in intercepting]
    harmless = _key_set("AutogradFunctionality", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA")
    key_sets = _key_set("CPU"), _key_set("CUDA"), harmless
    library = ctypes.CDLL(_C.__file__)
    functions = [ctypes.cast(library[name], ctypes.c_void_p).value for name in _CPP_FUNCTIONS]

    tensor_offset = object.__basicsize__
    if torch.version.hip or _word_at(id(example) + tensor_offset) != impl:
        return None
    offsets = [at for at in range(0, _IMPL_BYTES, 8) if _word_at(impl + at) == own_keys]
    if len(offsets) != 1:
        return None
    return library._handle, tensor_offset, offsets[0], key_sets, keys, functions


def native_layout(example: Tensor) -> tuple[Any, ...] | None:
    """What native_load in torch_native.c takes, or None to send every call to the dispatcher."""
    return _either(partial(_probe_layout, example), None)


# ---- Kernels in the dispatcher ----


def _find_untraced() -> Callable[[Any], Any]:
    frames = _C._dynamo.eval_frame
    skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    set_strategy = frames.set_code_exec_strategy

    def mark(function: Any) -> Any:
        set_strategy(function.__code__, skip_all)
        return function

    return mark


_disable: Callable[[Any], Any] = torch.compiler.disable
_mark_untraced = _either(_find_untraced, _disable)


def untraced(function: _Function) -> _Function:
    """A decorator that hides a kernel from torch.compile, which would otherwise trace it as user
    code when it is called after a graph break."""
    hidden: _Function = _mark_untraced(function)
    return hidden


def _find_without_autocast() -> Callable[[], AbstractContextManager[Any]]:
    keys = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C.DispatchKey.AutocastCUDA)
    return partial(_C._ExcludeDispatchKeyGuard, keys)


def _autocast_off() -> AbstractContextManager[Any]:
    stack = ExitStack()
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


# Returns a context manager within which autocast is off.
without_autocast = _either(_find_without_autocast, _autocast_off)


def _find_below_autograd() -> Callable[..., Any]:
    key_set_of, after, guard = (
        _C.DispatchKeySet.from_raw_repr,
        _C._after_autograd_keyset,
        _C._AutoDispatchBelowAutograd,
    )
    devices = _C.DispatchKey.CPU, _C.DispatchKey.CUDA

    @cache
    def next_keys(raw: int) -> Any:
        below = key_set_of(raw) & after
        return None if below.highestPriorityTypeId() in devices else below

    def run(overload: Any, kernel: Any, keys: Any, args: Any, keywords: Any) -> Any:
        below = next_keys(keys.raw_repr())
        if below is None:  # saves a second trip through the dispatcher
            return kernel(*args, **keywords)
        with guard():
            return overload.redispatch(below, *args, **keywords)

    return run


def _redispatch(overload: Any, _: Any, keys: Any, args: Any, keywords: Any) -> Any:
    return overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *args, **keywords)


# below_autograd(overload, kernel, keys, args, keywords) passes a call on from an op's autograd
# kernel to the next dispatch key. `kernel` is the op's kernel for real tensors.
below_autograd = _either(_find_below_autograd, _redispatch)

# Whether this thread is inside a kernel below autograd, where calls must not be recorded. With
# None, every call that needs a gradient goes through the dispatcher, which knows that by itself.
is_below_autograd: Callable[[], bool] | None = _either(
    lambda: partial(
        _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
    ),
    None,
)


class NodeKind(NamedTuple):
    """How to add a node to the autograd graph from within a kernel of the dispatcher."""

    base: type  # of the node's class
    # in_kernel(record, compute, arguments) calls `record(compute, arguments)`, which applies a node
    # whose forward calls `compute`. Under torch.func, it first sets the state that this needs.
    in_kernel: Callable[..., Any]
    # Whether that works under torch.func. If not, the node is applied before the dispatcher.
    suits_transforms: bool


def _find_node_kind() -> NodeKind:
    from torch._functorch.utils import enable_single_level_autograd_function
    from torch.autograd.function import _SingleLevelFunction

    in_transform, set_forward_mode = (
        _C._are_functorch_transforms_active,
        forward_ad._set_fwd_grad_enabled,
    )

    def for_outer_transforms(compute: Callable[[Any], Any], arguments: Any) -> Any:
        with torch.enable_grad(), set_forward_mode(True):  # or they would record nothing
            return compute(arguments)

    def in_kernel(record: Callable[..., Any], compute: Callable[[Any], Any], arguments: Any) -> Any:
        if not in_transform():
            return record(compute, arguments)
        with enable_single_level_autograd_function():
            return record(partial(for_outer_transforms, compute), arguments)

    class Node(_SingleLevelFunction):
        # Compiled autograd asks each node for this, which only the public Function has.
        _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    return NodeKind(Node, in_kernel, True)


node_kind = _either(
    _find_node_kind, NodeKind(torch.autograd.Function, lambda record, *rest: record(*rest), False)
)


def _find_set_backward() -> Callable[[Any, Callable[..., Any]], None]:
    torch.autograd.Function._backward_cls.apply  # type: ignore[attr-defined]  # noqa: B018

    def set_backward(function: Any, backward: Callable[..., Any]) -> None:
        function._backward_cls.apply = backward

    return set_backward


# Has autograd call a Function's backward directly. Otherwise a wrapper looks it up at each call,
# which adds a twentieth to the time of a small op.
set_backward: Callable[[Any, Callable[..., Any]], None] = _either(
    _find_set_backward, lambda _function, _backward: None
)

# Removes what a torch.library.Library has registered. The fallback does nothing, as dropping the
# library's last reference removes that too.
unregister: Callable[[Any], None] = _either(lambda: torch.library.Library._destroy, lambda _: None)


def _find_block_calls() -> Callable[[Any, Callable[..., NoReturn]], None]:
    example = torch.ops.aten.add.Tensor
    example._op, example.overloadpacket._op, torch.library.Library._destroy  # noqa: B018

    def block_calls(overload: Any, refuse: Callable[..., NoReturn]) -> None:
        overload._op = overload.overloadpacket._op = refuse

    return block_calls


# block_calls(overload, refuse) makes an op call `refuse`. That must be done before the op is
# removed, or whoever still holds it would call into freed memory. With None, no op can be removed.
block_calls = _either(_find_block_calls, None)


# ---- Tracing ----


class Functionalization(NamedTuple):
    """Access to the step of a trace in which PyTorch rewrites ops that write in place."""

    mode: type
    base_of: Callable[[Tensor], Tensor | None]  # the whole tensor that a view is of
    node_of: Callable[[Tensor], Any]  # the fx node that produces a tensor, or None


def _find_functionalization() -> Functionalization:
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    def node_of(tensor: Any) -> Any:
        mode = get_proxy_mode()
        if not mode or not isinstance(tensor, FunctionalTensor):
            return None
        tracked = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
        return tracked and tracked.proxy.node

    return Functionalization(FunctionalTensorMode, get_base, node_of)


# With None, calls are rewritten in their autograd kernel instead, and ops write to copies.
functionalization = _either(_find_functionalization, None)


def _is_compiling_ahead() -> bool:
    state = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)  # slow to import
    return getattr(state, "aot_compilation", False) is True


# Whether AOTInductor is tracing. With None, we can't tell that from any other export.
is_compiling_ahead = _either(lambda: _is_compiling_ahead, None)


def _find_hint() -> Callable[[Any], Any]:
    from torch.fx.experimental.sym_node import SymNode

    SymNode.hint  # noqa: B018
    return lambda symbol: symbol if symbol.node.hint is None else symbol.node.hint


# The value that a symbolic size has in this trace, or else the symbol. It is for error messages.
hint_of: Callable[[Any], Any] = _either(_find_hint, lambda symbol: symbol)


# ---- DTensor ----


def replicates_implicitly(dtensor: Any) -> bool:
    """Whether `implicit_replication()` is on. If that can't be told, it is taken to be off."""
    return _either(lambda: bool(dtensor._op_dispatcher._allow_implicit_replication), False)


# ---- Modules ----


def _find_hook_check() -> Callable[[nn.Module], bool]:
    def has_hooks(layer: nn.Module) -> bool:
        every = nn.modules.module
        return bool(
            layer._forward_hooks
            or layer._forward_pre_hooks
            or layer._backward_hooks
            or layer._backward_pre_hooks
            or every._global_forward_hooks
            or every._global_forward_pre_hooks
            or every._global_backward_hooks
            or every._global_backward_pre_hooks
        )

    has_hooks(nn.Identity())
    return has_hooks


# Whether calling a module may run a hook. The fallback can't tell, and so always says yes.
may_have_hooks: Callable[[nn.Module], bool] = _either(_find_hook_check, lambda _: True)


def _find_parameters_in() -> Callable[[nn.ParameterList], list[Tensor]]:
    def parameters_in(parameters: nn.ParameterList) -> list[Tensor]:
        own: dict[str, Any] = parameters._parameters
        if len(own) == len(parameters):
            found = [own.get(str(k)) for k in range(len(own))]
            if all([each is not None for each in found]):
                return found  # type: ignore[return-value]
        return list(parameters)  # some are computed, as by pruning or a parametrization

    parameters_in(nn.ParameterList())
    return parameters_in


# A quicker `list(parameters)`. For hundreds of tables, that takes longer than the op's whole call.
parameters_in: Callable[[nn.ParameterList], list[Tensor]] = _either(
    _find_parameters_in, lambda parameters: list(parameters)
)
