"""The runtime under the ops: tensors, DLPack, memory, streams, GPU errors and profiler ranges."""
