"""Random choices that are recorded, so that a failing call can be repeated and made simpler.

Each choice has a name and a list of options, with the simplest first. The record holds the index of
the option that was taken, as in {"type T": 1, "H": 12, "layout of x": 2}. Making a call again from
that record, with one index lowered, gives a simpler call that is otherwise the same. In
property-based testing this is known as shrinking.
"""

import random
import zlib
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Choices = dict[str, int]  # for each choice's name, the index of the option that was taken

# The sizes of dims: on and around the widths of vectors, warps and blocks, and then large enough
# for a kernel to use several threads.
SMALL_SIZES = [0, 1, 2, 3, 4, 5, 7, 8]
SIZES = [*SMALL_SIZES, 9, 16, 17, 31, 32, 33, 64, 65, 128, 129, 255, 257, 1024, 1025, 4099]
SIZES += [16385, 70001]


class Draws:
    """The choices of one call. They are random, unless a record to repeat is `given`.

    `budget` is the most elements that one input may have. Within a call, a name that is asked for
    twice gets the same answer.
    """

    def __init__(self, seed: int, budget: int, given: Choices | None) -> None:
        self.seed, self.budget, self.given = seed, budget, given
        self.made: Choices = {}  # the record
        self.planned: Choices = {}  # taken instead of a random choice
        self.random = random.Random(seed)

    @property
    def largest_size_index(self) -> int:
        """The index in SIZES of the largest that is within the budget."""
        return sum(size <= self.budget for size in SIZES) - 1

    def pick(self, name: str, options: Sequence[T], simplest: float = 0.0) -> T:
        """Picks an option. With the probability `simplest` it is the first, and else it is any."""
        first = self.random.random() < simplest
        return self._choose(name, options, 0 if first else self.random.randrange(len(options)))

    def size(self, name: str) -> int:
        """Picks a dim's size: mostly small, but often the largest, as only that starts threads."""
        small = self.random.randrange(len(SMALL_SIZES))
        any_size = self.random.randrange(self.largest_size_index + 1)
        (index,) = self.random.choices([small, any_size, self.largest_size_index], [3, 2, 1])
        return self._choose(name, SIZES, index)

    def _choose(self, name: str, options: Sequence[T], at_random: int) -> T:
        index = self.planned.get(name, at_random) if self.given is None else self.given.get(name, 0)
        return options[min(self.made.setdefault(name, index), len(options) - 1)]

    def generator(self, name: str) -> np.random.Generator:
        """For a tensor's values. It depends only on the seed and the name, not on other choices."""
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])
