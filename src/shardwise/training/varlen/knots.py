"""The few lengths that the search prices, called knots, and how much each counts in a layout's step."""

from functools import cache, lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from shardwise.training.config.job import Job
from shardwise.training.varlen.batching import Floats, Integers, unpadded_batches

_SHORTEST_KNOT = 64


class Mix(NamedTuple):
    """The slowest replica's micro-batches, as interpolation weights on the knots."""

    knots: tuple[int, ...]
    of_all: list[float]
    of_first: list[float]
    of_leading: list[float]  # of the first of each round of pp


class Mixes:
    """One job's mixes. The draws do not depend on the padding, nor the knots on the draws."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.at, self.knots = cache(self._mix), cache(self._knots)
        self._drawn, self._weights = cache(self._draw), cache(self._interpolation)
        self._ends = cache(self._ends_of)

    def _mix(self, sequences: int, pp: int, multiple: int) -> Mix:
        """The mix when one micro-batch on all replicas holds `sequences`, each padded to a `multiple`."""
        shares = self._drawn(sequences, pp) @ self._weights(multiple)
        rows = (shares / shares.sum(axis=1, keepdims=True)).tolist()
        used = [*(share > 0 for share in rows[0][:-1]), True]  # the longest has the sizes
        return Mix(tuple(compress(self.knots(multiple), used)), *(list(compress(row, used)) for row in rows))

    def _draw(self, sequences: int, pp: int) -> Floats:
        """For each row of a mix, how many of its micro-batches have each of the job's lengths."""
        ends, chances, so_far = self._ends(sequences)
        return np.diff([*so_far, chances @ -(-ends // pp)], prepend=0)

    def _ends_of(self, sequences: int) -> tuple[Integers, Floats, list[Floats]]:
        """Each kind of step's micro-batches of each length or longer; its chance; and two rows' sums."""
        _, counts, chances = unpadded_batches(self._job, sequences)
        ends = counts.cumsum(axis=1)
        return ends, chances, [chances @ ends, chances @ np.minimum(ends, 1)]

    def _knots(self, multiple: int) -> list[int]:
        longest = self._job.lengths[-1][0]
        halves = (longest >> power for power in range(max(1, (longest // _SHORTEST_KNOT).bit_length())))
        return sorted({self._job.padded(length, multiple) for length in halves})

    def _interpolation(self, multiple: int) -> Floats:
        """The weights on the knots of each of the job's lengths."""
        job, knots = self._job, self.knots(multiple)
        lengths = [job.padded(length, multiple) for length, _ in reversed(job.lengths)]
        return interpolation(tuple(lengths), tuple(knots))


@lru_cache(maxsize=64)
def interpolation(lengths: tuple[int, ...], knots: tuple[int, ...]) -> Floats:
    """Each length's weights on the knots."""
    return np.array([np.interp(lengths, knots, row) for row in np.eye(len(knots))]).T


@lru_cache(maxsize=4)
def mixes_for(job: Job) -> Mixes:
    return Mixes(job)
