"""Finds which kinds of GPU this machine has.

Starting CUDA takes far longer than a cache hit, so the answer is kept in the cache, in gpus.json.
"""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .. import _core
from .._paths import cache_dir

_DEVICES = Path("/dev")
_LISTING_PROGRAM = """
from ext_tensor import _core
print(sorted({_core.describe_gpu(index)[1] for index in range(_core.gpu_count())}))
"""


def _ask_cuda() -> list[int]:
    """Asks in another process: if this one started CUDA, no child that it forks could use a GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # there is no driver
        return []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    answer = subprocess.check_output([sys.executable, "-c", _LISTING_PROGRAM], env=environment)
    return list(json.loads(answer.splitlines()[-1]))


def architectures() -> list[int]:
    """The compute capability of each kind of GPU that this process can use, such as 90."""
    # A card can change only with a reboot, at which the driver makes its device files anew. So the
    # saved answer holds for as long as their change times do.
    devices = sorted([*_DEVICES.glob("nvidia[0-9]*"), *_DEVICES.glob("dxg")])  # the last is WSL's
    files = [(path.name, path.stat().st_ctime_ns) for path in devices]
    if not files:
        return _ask_cuda()
    variables = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    key = json.dumps([os.uname().nodename, files, variables, os.stat(_core.__file__).st_ctime_ns])
    saved = cache_dir() / "gpus.json"
    with suppress(OSError, ValueError, LookupError, TypeError):  # absent, damaged or stale
        return [int(number) for number in json.loads(saved.read_bytes())[key]]
    if answer := _ask_cuda():  # an empty answer is not saved, as the failure may be temporary
        with suppress(OSError):
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps({key: answer}))
    return answer
