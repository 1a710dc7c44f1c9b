"""What is known of a tensor while JAX traces a call."""

from typing import Any, NamedTuple

import jax


class Buffer(NamedTuple):
    """A tensor as the kernel has it. Without x64, JAX may have it in a narrower dtype."""

    shape: tuple[Any, ...]
    dtype: str
    is_read: bool = True  # if not, it is no operand

    @property
    def dtype_in_jax(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.dtype)

    def is_like(self, other: "Buffer") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype)
