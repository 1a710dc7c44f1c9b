"""Every test in this folder has JAX's default device set for it."""

from support.jax_calls import default_device  # noqa: F401
