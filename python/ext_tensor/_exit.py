"""Makes a process fail if it ends with a GPU error that was never raised.

A GPU kernel that meets a bad value, such as an id out of range, can only record it. A later call
raises it. If no call follows, `_core.finish` prints it at exit and makes the exit status 1.
"""

import atexit
import os
import sys

from . import _core


def _exit_if_an_error_is_pending() -> None:
    if _core.finish():
        sys.stdout.flush()
        os._exit(1)


def _add_worker_finalizer(_: object = None) -> None:
    """multiprocessing may end a worker with os._exit, which skips atexit. Its finalizers do run."""
    from multiprocessing.util import Finalize

    Finalize(None, _exit_if_an_error_is_pending, exitpriority=-sys.maxsize)  # which runs last


def _hook_forked_worker() -> None:
    """A forked worker starts by clearing the finalizers, so ours must be added after that."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_core, _add_worker_finalizer)


def install_hooks() -> None:
    atexit.register(_core.finish)
    os.register_at_fork(after_in_child=_hook_forked_worker)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():  # imported within a worker
        _add_worker_finalizer()
