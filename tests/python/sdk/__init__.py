"""Writing ops: declarations, kernels, building, loading, binding, and the command line."""
