"""Ops in JAX: eager calls, jit and the other transforms, and export."""
