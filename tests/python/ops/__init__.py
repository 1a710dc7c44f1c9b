"""The built-in ops and their gradient ops: values, layouts, bad arguments and determinism."""
