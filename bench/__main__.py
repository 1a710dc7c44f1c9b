"""Times ops beside their peers and the memory limit, and times calls, copies and builds."""

import argparse
import os
import re
import sys
import warnings
from pathlib import Path

import ext_tensor as et
import torch

from .measure import Peers
from .sections import DeviceBenchmark, Options


def main() -> int:
    # The GPU goes first: its copy cases must write to newly mapped pages, and once a `CpuClock`
    # exists, malloc reuses freed pages for the rest of the process.
    present = ["cuda", "cpu"] if et.gpu_count() and torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: every one present")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--no-peers", action="store_true", help="time the ops without their peers")
    parser.add_argument("--seed", type=int, default=0, help="draws the sweeps' cases")
    parser.add_argument(
        "--compile-sweep", action="store_true", help="add torch.compile to the sweep's peers"
    )
    parser.add_argument("--output", type=Path, default=Path("build/bench"), metavar="DIR")
    args = parser.parse_args()
    if args.device and args.device not in present:
        parser.error("--device cuda needs a GPU that both ext_tensor and PyTorch can use")
    try:
        only = re.compile(args.only)
    except re.error as error:
        parser.error(f"--only: {error}")

    # torch.compile makes about one kernel for a case, so its pool of compiler processes would
    # only compete with the timed calls.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # The empty graph is that of a peer which returns its input, and so launches nothing.
    for expected in ("Synchronization debug mode", "Casting complex", "The CUDA Graph is empty"):
        warnings.filterwarnings("ignore", expected)
    args.output.mkdir(parents=True, exist_ok=True)
    peers = Peers.NONE if args.no_peers else Peers.COMPILED
    sweep_peers = peers if args.compile_sweep else min(peers, Peers.EAGER)
    options = Options(only, peers, sweep_peers, args.seed, args.output)
    devices = [args.device] if args.device else present
    passed = [DeviceBenchmark(device, options).run() for device in devices]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
