"""Trains a click-through model with our layers and in stock PyTorch, and times a step of each.

The models are in click_models.py. Each is timed eagerly and compiled, and on a GPU also as a CUDA
graph. The script fails unless all give the same gradients and the same losses.
"""

import argparse
import copy
import platform
import random
import re
import sys
import time
from pathlib import Path
from statistics import median

import ext_tensor as et
import torch
from click_models import MODELS, USUAL_MODEL, ClickModel, Slots, random_batch
from torch import Tensor

Batch = tuple[list[Slots], Tensor]
SIZES = {"cuda": (4096, 100_000), "cpu": (128, 5_000)}  # samples in a batch, and rows in a table
BATCHES = 4
WARM_UP_STEPS = 7  # not timed: one compiles, one for each batch captures it, and two are spare
LOSS_TOLERANCE = 1e-3  # one rounding of TF32, in which a GPU multiplies the MLP's matrices


def check_gradients(models: dict[str, ClickModel], batch: Batch) -> None:
    """Checks that every model gives our loss and gradients.

    It works in float64. In float32, rounding could change the sign of an input of PReLU, and so
    change its slope.
    """
    results = {}
    for name, model in models.items():
        exact = copy.deepcopy(model).double()
        torch.manual_seed(1)
        # Noise breaks ties for a max, where scatter_reduce would split the gradient among the rows.
        for table in exact.tables:
            table.data += 1e-9 * torch.rand_like(table)
        loss = exact(*batch)
        results[name] = loss, torch.autograd.grad(loss, list(exact.parameters()))
        torch.testing.assert_close(results[name], results["ours"], rtol=1e-9, atol=1e-13)
    print("All models give the same loss and gradients.")


class Trainer:
    """Trains a copy of a model in one mode, and records each step's loss and milliseconds."""

    def __init__(self, model: ClickModel, mode: str) -> None:
        self.model, self.graphed = copy.deepcopy(model), "graph" in mode
        if "compiled" in mode:
            self.model.compile(fullgraph=True, dynamic=False)  # type: ignore[no-untyped-call]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, fused=True)
        # For each batch's id(): its CUDA graph, and the tensor in which that leaves the loss.
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self.memory_pool = torch.cuda.graph_pool_handle() if self.graphed else None
        self.losses: list[float] = []
        self.times: list[float] = []

    def train(self, batch: Batch) -> Tensor:
        self.optimizer.zero_grad()
        loss: Tensor = self.model(*batch)
        loss.backward()  # type: ignore[no-untyped-call]
        self.optimizer.step()
        return loss.detach()

    def replay(self, batch: Batch) -> Tensor:
        """Runs the whole step as one CUDA graph, so that the CPU need not launch each kernel."""
        if id(batch) not in self.graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self.memory_pool):
                self.graphs[id(batch)] = graph, self.train(batch)
        graph, loss = self.graphs[id(batch)]
        graph.replay()
        return loss

    def step(self, batch: Batch) -> None:
        start = time.perf_counter()
        # The first step is never captured, as it may compile the model.
        loss = self.replay(batch) if self.graphed and self.times else self.train(batch)
        if loss.is_cuda:
            torch.cuda.synchronize()
        self.times.append(1e3 * (time.perf_counter() - start))
        self.losses.append(loss.item())


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"


def report(trainers: dict[tuple[str, str], Trainer], modes: list[str]) -> None:
    """Prints a table of step times, with a row for each model and a column for each mode."""
    times = {key: median(trainer.times[WARM_UP_STEPS:]) for key, trainer in trainers.items()}

    def line(name: str, cells: list[str]) -> None:
        print(f"{name:28}" + "".join(f"{cell:>17}" for cell in cells))

    line("Median ms for a step", modes)
    for name in MODELS:
        line(name, [f"{times[name, mode]:.2f}" for mode in modes])
    for title, stock in ("the usual", [USUAL_MODEL]), ("the best stock", MODELS.keys() - {"ours"}):
        speedups = [
            min(times[name, mode] for name in stock) / times["ours", mode] for mode in modes
        ]
        line(f"{title} / ours", [f"{speedup:.2f}" for speedup in speedups])


def main() -> None:
    present = ["cuda", "cpu"] if et.gpu_count() and torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=present, default=present[0])
    parser.add_argument("--no-compile", action="store_true", help="time only the eager models")
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each model")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.device == "cuda":
        torch.set_float32_matmul_precision("high")

    samples, rows = SIZES[args.device]
    torch.manual_seed(0)
    with torch.device(args.device):
        batches = [random_batch(samples, rows) for _ in range(BATCHES)]
        models = {}
        for name, make in MODELS.items():
            torch.manual_seed(1)  # for the same weights in each
            models[name] = make(rows)
    ids = sum(len(slots.ids) for slots in batches[0][0])
    print(f"{hardware(args.device)}: batches of {samples:,} samples, with {ids:,} ids.")
    check_gradients(models, batches[0])

    modes = ["eager"] if args.no_compile else ["eager", "compiled"]
    if args.device == "cuda":
        modes += [f"{mode}, graph" for mode in modes]
    trainers = {(name, mode): Trainer(models[name], mode) for name in models for mode in modes}
    for step in range(WARM_UP_STEPS + args.steps):
        # The models take turns, in a random order. So a change in the machine's speed, or what the
        # model before has left in the caches, favours none of them.
        for trainer in random.Random(step).sample(list(trainers.values()), len(trainers)):
            trainer.step(batches[step % BATCHES])
    report(trainers, modes)

    losses = torch.tensor([trainer.losses for trainer in trainers.values()])
    gap = (losses - losses[0]).abs().max()
    print(
        f"The loss went from {losses[0, 0]:.3f} to {losses[0, -1]:.3f}, in all to within {gap:.0e}."
    )
    if not gap <= LOSS_TOLERANCE:  # so that NaN fails too
        sys.exit(f"That is more than {LOSS_TOLERANCE:g}.")


if __name__ == "__main__":
    main()
