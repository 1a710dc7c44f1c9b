"""This machine's GPUs. The answer is kept, as starting CUDA takes far longer than a cache hit."""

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
_QUESTION = """
from ext_tensor import _core
print(sorted({_core.describe_gpu(index)[1] for index in range(_core.gpu_count())}))
"""


def _ask_cuda() -> list[int]:
    """Another process asks, as no child that this one forks could use a GPU afterwards."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # there is no driver
        return []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    answer = subprocess.check_output([sys.executable, "-c", _QUESTION], env=environment)
    return list(json.loads(answer.splitlines()[-1]))


def architectures() -> list[int]:
    """The compute capability of each kind of GPU that this process can use, such as 90."""
    # The driver makes its device files anew at each boot, before which no card can change.
    devices = sorted([*_DEVICES.glob("nvidia[0-9]*"), *_DEVICES.glob("dxg")])  # the last is WSL's
    files = [(path.name, path.stat().st_ctime_ns) for path in devices]
    if not files:
        return _ask_cuda()
    choice = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    question = json.dumps([os.uname().nodename, files, choice, os.stat(_core.__file__).st_ctime_ns])
    memo = cache_dir() / "gpus.json"
    with suppress(OSError, ValueError, LookupError, TypeError):  # absent, damaged or another's
        return [int(number) for number in json.loads(memo.read_bytes())[question]]
    if answer := _ask_cuda():  # finding none may be a passing failure
        with suppress(OSError):
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(json.dumps({question: answer}))
    return answer
