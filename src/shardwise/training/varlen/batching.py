"""The lengths that micro-batches are padded to, when a step draws its sequences from a distribution.

With variable lengths a step's sequences are sorted, grouped, and dealt to the replicas in turn. The
first replica then has the longest micro-batch of every turn, so it alone sets the step's time.
Otherwise they are padded to the step's longest, or by the Trainer's collators to each micro-batch's own.
"""

from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardwise.training.config.job import Job
from shardwise.training.config.layout import Layout
from shardwise.training.config.lengths import Bins

Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.int64]

_STEPS = 256  # the number of sampled steps that represent the distribution
_NORMAL_FROM = 20  # a binomial with a larger standard deviation is approximated as normal
# Quantiles of a collated micro-batch's length. The span between two is priced at its mean.
_STRATA = (0.3, 0.6, 0.85, 0.97, 1)
_RARE = 1e-6  # a step's longest sequence that is less likely than this is left out of its time


class Batches(NamedTuple):
    """The distinct mixes of lengths that a step can have, on the slowest replica."""

    lengths: list[int]  # padded, longest first
    counts: Integers  # for each kind of step, its micro-batches of each length
    chances: Floats  # of each kind of step

    @property
    def shares(self) -> Floats:
        """Each length's share of the micro-batches."""
        counts = self.chances @ self.counts
        return np.asarray(counts / counts.sum())


def batches_of(job: Job, layout: Layout) -> Batches:
    if _collates(job):
        count = job.micro_batches(layout)
        return _collated(job.lengths, layout.micro_batch, layout.dp, 1 if in_lockstep(layout) else count)
    return batches(job, layout.micro_batch * layout.dp, layout.length_multiple)


def in_lockstep(layout: Layout) -> bool:
    """Whether the replicas wait for each other in every micro-batch, and not only once a step."""
    return layout.zero > 1


def _collates(job: Job) -> bool:
    return job.framework.is_trainer and not job.variable_seq_lengths


@lru_cache(maxsize=256)
def _collated(bins: Bins, size: int, replicas: int, between_waits: int) -> Batches:
    """Each kind of step here is one micro-batch, which stands for all that the slowest replica runs.

    A replica that waits after each takes the time of the longest on any. Over n micro-batches, its own
    differences even out, and the wait for each shrinks with the root of n.
    """
    lengths, below = np.array([length for length, _ in bins]), _cumulative(bins)
    waited = between_waits**-0.5
    below = (1 - waited) * below**size + waited * below ** (size * replicas)
    if len(bins) > len(_STRATA):
        tokens = np.cumsum([0, *lengths * np.diff(below, prepend=0)])
        edges = np.array([0, *_STRATA])
        lengths = np.rint(np.diff(np.interp(edges, [0, *below], tokens)) / np.diff(edges)).astype(int)
        below = edges[1:]
    distinct, places = np.unique(lengths, return_inverse=True)
    chances = np.bincount(places, np.diff(below, prepend=0)).astype(float)[::-1]
    return Batches(distinct[::-1].tolist(), np.eye(len(distinct), dtype=np.int64), chances)


@lru_cache(maxsize=256)
def batches(job: Job, sequences: int, multiple: int) -> Batches:
    """The mixes of lengths.

    `sequences` is the micro-batch size times the number of replicas. Lengths are padded to a `multiple`.
    """
    lengths, counts, chances = unpadded_batches(job, sequences)
    used = counts.any(axis=0)
    padded = np.array([job.padded(length, multiple) for length in lengths])[used]
    starts = np.flatnonzero(np.diff(padded, prepend=0))
    return Batches(padded[starts].tolist(), np.add.reduceat(counts[:, used], starts, axis=1), chances)


@lru_cache(maxsize=64)
def unpadded_batches(job: Job, sequences: int) -> Batches:
    """As `batches`, with every one of the job's lengths."""
    lengths = [length for length, _ in reversed(job.lengths)]
    if job.variable_seq_lengths:
        counts = _led_groups(job, sequences)
        return Batches(lengths, counts, np.full(len(counts), 1 / len(counts)))
    chances = np.diff(_cumulative(job.lengths) ** job.global_batch, prepend=0)[::-1]
    counts = -(-job.global_batch // sequences) * np.eye(len(chances), dtype=np.int64)[chances > _RARE]
    return Batches(lengths, counts, chances[chances > _RARE] / chances[chances > _RARE].sum())


def padding_share(job: Job, layout: Layout) -> float:
    """The share of padding among the tokens that all replicas compute."""
    lengths = np.array([length for length, _ in reversed(job.lengths)])
    if job.variable_seq_lengths:
        real = _draws(job.lengths, job.global_batch).mean(axis=0) @ lengths
        padded = [job.padded(int(length), layout.length_multiple) for length in lengths]
        computed = layout.micro_batch * _led_groups(job, layout.micro_batch).mean(axis=0) @ padded
    elif _collates(job):
        step = _collated(job.lengths, layout.micro_batch, 1, 1)
        real, computed = job.mean_len, step.shares @ step.lengths
    else:
        step = batches(job, layout.micro_batch * layout.dp, layout.length_multiple)
        real, computed = job.mean_len, step.shares @ step.lengths
    return max(0.0, round(float(1 - real / computed), 9))


def _led_groups(job: Job, size: int) -> Integers:
    """For each step, how many of its sorted groups of `size` sequences have each length as their longest."""
    started = -(-_draws(job.lengths, job.global_batch).cumsum(axis=1) // size)
    return np.asarray(np.diff(started, axis=1, prepend=0))


def _cumulative(bins: Bins) -> Floats:
    sums = np.cumsum([weight for _, weight in bins], dtype=float)
    return np.asarray(sums / sums[-1])


@lru_cache(maxsize=64)
def _draws(bins: Bins, batch: int) -> Integers:
    """Each step's sequences of each length, longest first.

    Each length's count is a binomial share of what the longer ones leave. The steps take evenly spaced
    quantiles of it, so that a few hundred of them give the mean of very many.
    """
    random, weights = np.random.default_rng(0), np.array([weight for _, weight in bins])
    left, columns = np.full(_STEPS, batch), []
    for chance in (weights / weights.cumsum())[:0:-1]:
        quantiles = (random.permutation(_STEPS) + random.random()) / _STEPS
        columns.append(_binomial(quantiles, left, min(chance, 1 - 1e-12)))
        left = left - columns[-1]
    return np.column_stack([*columns, left])


def _binomial(quantiles: Floats, trials: Integers, chance: float) -> Integers:
    """Each quantile of its own number of trials, from the terms within five deviations of the mean."""
    deviations = np.sqrt(trials * chance * (1 - chance))
    if deviations.min() > _NORMAL_FROM:
        scores = [NormalDist().inv_cdf(quantile) for quantile in quantiles]
        return np.asarray(np.rint(trials * chance + deviations * scores), np.int64)
    reach = int(5 * deviations.max()) + 5
    trials, rows = np.unique(trials, return_inverse=True)
    first = np.maximum(0, (trials * chance).astype(np.int64) - reach)
    hits = first[:, None] + np.arange(2 * reach)
    with np.errstate(divide="ignore"):
        ratios = np.log(np.maximum(0, trials[:, None] - hits) / (hits + 1) * (chance / (1 - chance)))
    logs = np.column_stack([np.zeros(len(trials)), ratios.cumsum(axis=1)])
    sums = np.exp(logs - logs.max(axis=1, keepdims=True)).cumsum(axis=1)[rows]
    return np.asarray(first[rows] + (sums < quantiles[:, None] * sums[:, -1:]).sum(axis=1))
