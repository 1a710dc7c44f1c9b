"""Hard conditions: failed allocations, guard pages, huge tensors, threads, fork and exit.

The modules whose names don't start with `test_` are programs that the tests run in a new process.
"""
