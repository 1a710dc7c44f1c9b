"""Makes input tensors, on any device and in any layout, and reads results back."""

import numpy as np
import torch

from support import capsules, reference
from support.layouts import broadcast_strides, reach_of, strides_of

PLACES = {"cpu": "cpu", "cuda": "cuda:0"}  # our name for each of PyTorch's devices
UNWRITTEN = 111  # what an output holds at first, so that an element which is not written shows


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
    """A copy of a matrix as a slice of a wider one, whose other columns are NaN."""
    wider = x.new_full((len(x), before + x.shape[1] + after), float("nan"), device=device)
    return wider[:, before : before + x.shape[1]].copy_(x)


def mixed_lengths(rows):
    """Groups of tiny, middling, empty and long sequences, and one huge: about `rows` rows."""
    groups = [torch.randint(most + 1, (rows // (3 * most) + 1,)) for most in (2, 40, 3000, 1)]
    return torch.cat(
        [*groups[:2], torch.zeros(rows // 8).long(), torch.tensor([rows // 3]), *groups[2:]]
    )


def offsets_of(lengths, dtype="int64", device="cpu"):
    return tensor_of(np.cumsum([0, *lengths]), dtype, device)


def to(device, *arguments):
    """Moves tensors, and lists of them."""
    return [to(device, *a) if isinstance(a, list) else a.to(device) for a in arguments]


def on_cpu(x):
    if isinstance(x, LaidOut):
        return x.read()
    return (x if isinstance(x, torch.Tensor) else torch.from_dlpack(x)).cpu()


def values_of(x):
    """A NumPy array of x's exact values, with floats and complex numbers widened."""
    x = on_cpu(x)
    if x.is_complex():
        return x.to(torch.complex128).numpy()
    return (x.double() if x.is_floating_point() else x).numpy()


def bytes_of(x):
    return on_cpu(x).contiguous().view(-1).view(torch.uint8).numpy().tobytes()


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
            broadcast_strides(strides, shape, full_shape or shape),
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
    """An output, filled with a value that results are unlikely to have."""
    return LaidOut(torch.full(shape, float(UNWRITTEN)).to(getattr(torch, dtype)), layout, device)


def unwritten_like(x, device):
    return torch.full_like(x, UNWRITTEN, device=device)


def small_integers(shape, dtype, most=4):
    """Sums and products of these are exact in float32."""
    return torch.randint(-most, most + 1, shape).to(getattr(torch, dtype))


def special_floats(dtype):
    """Zero, the smallest numbers, the largest, infinity and a few more, of each sign, and NaN."""
    form = reference.FORMATS[dtype]
    least_normal = 2.0**form.least_exponent
    least = least_normal * 2.0 ** (1 - form.digits)
    sizes = np.array([0, least, least_normal, 0.5, 1, 2, 2.5, 3, form.largest, np.inf])
    return np.concatenate([sizes, -sizes, [np.nan]])


def all_pairs(values):
    """Two arrays that together pair each value with each."""
    return np.repeat(values, len(values)), np.tile(values, len(values))
