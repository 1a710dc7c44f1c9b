"""Makes inputs, on any device and in any layout, and compares results."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import threading
from pathlib import Path

import capsules
import ext_tensor as et
import numpy as np
import pytest
import reference
import torch
from layouts import LAYOUTS as LAYOUTS
from layouts import reach_of, stretched, strides_of

PLACES = {"cpu": "cpu", "cuda": "cuda:0"}
ISAS = ["baseline", "avx2", "avx512"]


def dtype_of(tensor):
    return str(tensor.dtype).removeprefix("torch.")


def tensor_of(values, dtype, device="cpu"):
    """A PyTorch tensor of values that `dtype` holds exactly."""
    if not isinstance(values, np.ndarray):
        return torch.tensor(values, dtype=getattr(torch, dtype)).to(device)
    return torch.from_numpy(values.copy()).to(getattr(torch, dtype)).to(device)


def randn(shape, dtype="float32"):
    wide = {"float64": torch.float64, "complex128": torch.complex128, "complex64": torch.complex64}
    return torch.randn(shape, dtype=wide.get(dtype, torch.float32)).to(getattr(torch, dtype))


def random_bits(count, dtype):
    kind = getattr(torch, dtype)
    return torch.randint(256, (count * kind.itemsize,), dtype=torch.uint8).view(kind)


def columns_of_wider(x, before, after, device):
    """A copy of a matrix as a slice of columns, whose neighbours would spoil any result."""
    wider = x.new_full((len(x), before + x.shape[1] + after), float("nan"), device=device)
    return wider[:, before : before + x.shape[1]].copy_(x)


def mixed_lengths(rows):
    """Runs of tiny, middling, empty and long sequences, and a giant: about `rows` rows in all."""
    runs = [torch.randint(most + 1, (rows // (3 * most) + 1,)) for most in (2, 40, 3000, 1)]
    return torch.cat(
        [*runs[:2], torch.zeros(rows // 8).long(), torch.tensor([rows // 3]), *runs[2:]]
    )


def offsets_of(lengths, dtype="int64", device="cpu"):
    return tensor_of(np.cumsum([0, *lengths]), dtype, device)


def to(device, *arguments):
    """Moves tensors, and lists of them."""
    return [to(device, *a) if isinstance(a, list) else a.to(device) for a in arguments]


def stall():
    """Keeps the current stream busy until the host has queued all that follows."""
    torch.cuda._sleep(400_000_000)


@contextlib.contextmanager
def never_waiting_for(stream):
    """Holds the stream up until the block ends, however slow the host is, and then stalls it. A
    block that waits for the stream fails, once a timer has let it through."""
    torch.cuda._sleep(0)  # loads the kernel of the stall, which would else wait for the gate
    gate = torch.zeros(1, dtype=torch.int32, pin_memory=True)
    timer = threading.Timer(30, gate.fill_, [1])
    handles = map(ctypes.c_void_p, (stream.cuda_stream, gate.data_ptr()))
    assert ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2(*handles, 1, 0) == 0  # for gate >= 1
    passed = stream.record_event()
    timer.start()
    try:
        with torch.cuda.stream(stream):
            stall()
        yield
        assert not passed.query(), "it waited for the stream"
    finally:
        timer.cancel()
        gate.fill_(1)
        passed.synchronize()  # the GPU reads the gate until then


def overwrite(targets, sources):
    flat = torch.utils._pytree.tree_leaves
    with torch.no_grad():
        for target, source in zip(flat(targets), flat(sources), strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)


def on_host(x):
    if isinstance(x, LaidOut):
        return x.read()
    return (x if isinstance(x, torch.Tensor) else torch.from_dlpack(x)).cpu()


def values_of(x):
    """A NumPy array of x's exact values, with floats and complex numbers widened."""
    x = on_host(x)
    if x.is_complex():
        return x.to(torch.complex128).numpy()
    return (x.double() if x.is_floating_point() else x).numpy()


def bytes_of(x):
    return on_host(x).contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _assert_all(right, got, want, note):
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        wrong = f"{np.count_nonzero(~right)} of {right.size} values are wrong"
        pytest.fail(f"{wrong}; at {at} is {got[at]!r}, not {want[at]!r} {note}")


def _comparable(got, want, dtype):
    got = on_host(got)
    assert dtype is None or dtype_of(got) == dtype
    got = values_of(got)
    want = values_of(want) if isinstance(want, torch.Tensor) else np.asarray(want)
    assert got.shape == want.shape
    return got, want


def assert_same(got, want, dtype=None, *, signed_zeros=True, note=""):
    """Equal in shape and in every bit, but for the sign and payload of a NaN."""
    got, want = _comparable(got, want, dtype)
    parts = [(got.real, want.real), (got.imag, want.imag)] if got.dtype.kind == "c" else None
    for a, b in parts or [(got, want)]:
        right = a == b
        if a.dtype.kind == "f":
            if signed_zeros:
                right &= np.signbit(a) == np.signbit(b)
            right |= np.isnan(a) & np.isnan(b)
        _assert_all(right, got, want, note)


@np.errstate(invalid="ignore", over="ignore")
def assert_within(got, want, bound, dtype=None, *, note=""):
    got, want = _comparable(got, want, dtype)
    near = np.isfinite(want) & (np.abs(got - want) <= bound)
    _assert_all(near | (got == want) | (np.isnan(got) & np.isnan(want)), got, want, note)


@contextlib.contextmanager
def refused(error, *words):
    """The block raises an error that holds every word; on a GPU, the wait after it may."""
    with pytest.raises(error) as caught:
        yield
        et.synchronize()
    for word in words:
        assert word in str(caught.value)


def run_interpreter(arguments, **environment):
    """How a new interpreter ends, and what it prints."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=None if "EXT_TEST_SEEDS" in os.environ else 300,
        check=False,
    )


def run_script(name, *arguments, **environment):
    """The same for a script of this folder."""
    return run_interpreter([Path(__file__).with_name(name), *arguments], **environment)


def run_ranks(count, script, *arguments):
    """The same for that many processes of torch.distributed, on this machine alone."""
    options = ["--standalone", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *options, script, *arguments]
    return run_interpreter(command, GLOO_SOCKET_IFNAME="lo")


def run_python(code, **environment):
    """What the code prints in a new interpreter."""
    done = run_interpreter(["-c", code], **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@functools.cache
def _best_isa():
    return run_python("import ext_tensor as et; print(et.cpu_isa())", EXT_TENSOR_ISA="")


def skip_unless_the_cpu_has(isa):
    if ISAS.index(isa) > ISAS.index(_best_isa()):
        pytest.skip(f"this CPU lacks {isa}")


class LaidOut(capsules.Producer):
    """A copy of a CPU tensor in one of LAYOUTS, between guard bytes, as a DLPack producer.

    It is shown with `full_shape`, if that is given, by strides of zero.
    """

    GUARD_BYTES, GUARD = 256, 0xA5

    def __init__(self, values, layout, device, full_shape=None):
        size, shape = values.element_size(), tuple(values.shape)
        strides = strides_of(shape, layout)
        before, after = reach_of(shape, strides)
        shift = {"shifted": size, "misaligned": 1}.get(layout, 0)
        start = self.GUARD_BYTES + shift + before * size
        length = start + (after + 1) * size + self.GUARD_BYTES
        element = np.dtype(f"u{size}" if size <= 8 else f"V{size}")

        self.dtype = values.dtype
        self._view = lambda raw: np.ndarray(shape, element, raw, start, [s * size for s in strides])
        raw = torch.full((length,), self.GUARD, dtype=torch.uint8)
        if values.numel():
            self._view(raw.numpy())[...] = np.frombuffer(bytes_of(values), element).reshape(shape)
        self.memory = raw.to(device)
        super().__init__(
            self.memory.data_ptr() + start,
            full_shape or shape,
            stretched(strides, shape, full_shape or shape),
            deleter=False,
            device_type=capsules.CPU if device == "cpu" else capsules.CUDA,
            code=capsules.type_code(dtype_of(values)),
            bits=8 * size,
        )

    def read(self):
        """The values, after a check that no byte around or between them has changed."""
        raw = self.memory.cpu().numpy().copy()
        view = self._view(raw)
        values = torch.empty(view.shape, dtype=self.dtype)
        if view.size:
            values.view(-1).view(torch.uint8).numpy().view(view.dtype)[:] = view.reshape(-1)
            view[...] = np.full(view.itemsize, self.GUARD, np.uint8).view(view.dtype)[0]
        assert (raw == self.GUARD).all(), "memory outside the tensor was written"
        return values


def blank(shape, dtype, layout, device):
    """A place for a result, which starts with a value that results are unlikely to have."""
    return LaidOut(torch.full(shape, 111.0).to(getattr(torch, dtype)), layout, device)


def special_floats(dtype):
    form = reference.FORMATS[dtype]
    least_normal = 2.0**form.least_exponent
    least = least_normal * 2.0 ** (1 - form.digits)
    sizes = np.array([0, least, least_normal, 0.5, 1, 2, 2.5, 3, form.largest, np.inf])
    return np.concatenate([sizes, -sizes, [np.nan]])


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))
