"""Makes a process fail if it ends with a bad value on a GPU that no call has raised."""

import atexit
import os
import sys

from . import _core


def _fail_if_any_is_lost() -> None:
    if _core.finish():
        sys.stdout.flush()
        os._exit(1)


def _finalize_worker(_: object = None) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, _fail_if_any_is_lost, exitpriority=-sys.maxsize)


def _watch_forked_worker() -> None:
    """multiprocessing ends those with os._exit, after its own finalizers, which it clears first."""
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_core, _finalize_worker)


def watch() -> None:
    atexit.register(_core.finish)
    os.register_at_fork(after_in_child=_watch_forked_worker)
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _finalize_worker()
