"""This machine's GPUs. The answer is kept, as starting CUDA takes far longer than a cache hit."""

import json
import os
from contextlib import suppress
from pathlib import Path

from .. import _core
from .._paths import cache_dir

_DEVICES = Path("/dev")


def _ask_cuda() -> list[int]:
    return sorted({_core.describe_gpu(index)[1] for index in range(_core.gpu_count())})


def architectures() -> list[int]:
    """The compute capability of each kind of GPU that this process can use, such as 90."""
    # The driver makes its device files anew at each boot, before which no card can change.
    files = [(path.name, path.stat().st_ctime_ns) for path in sorted(_DEVICES.glob("nvidia[0-9]*"))]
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
