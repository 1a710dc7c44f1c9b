"""What is known of a tensor while JAX traces a call."""

from typing import Any, NamedTuple

import jax


class Buffer(NamedTuple):
    """A tensor's shape and dtype as the kernel sees them. JAX's dtype may be narrower."""

    shape: tuple[Any, ...]
    dtype: str
    is_read: bool = True  # if its values are not read, no array is passed for it

    @property
    def dtype_in_jax(self) -> Any:
        return jax.dtypes.canonicalize_dtype(self.dtype)

    def is_like(self, other: "Buffer") -> bool:
        return (self.shape, self.dtype) == (other.shape, other.dtype)
