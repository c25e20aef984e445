"""The balancing gradient under reentrant recompute, where a router first runs with no graph.

Its sum of probabilities is then a leaf, whose gradient arrives at the start of the backward pass. That
gradient waits here until the checkpoint runs the router again, and is then added to the logits' own.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.errors import InputError

Gradient = Callable[[Tensor, Tensor], Tensor]  # the logits', from the logits and the sum's gradient


class _Owed(NamedTuple):
    time: int  # autograd's count of nodes when the router ran
    turn: int
    gradient: Gradient
    upstream: Tensor


class Replays:
    """The gradients owed to one router's reruns."""

    def __init__(self, name: str) -> None:
        self.trained = True
        self._name = name
        self._turns = 0
        self._owed: list[_Owed] = []
        self._inner: list[_Owed] = []  # passed on to a checkpoint inside the one that is being rerun
        self._outer = -1  # the time of the one that is being rerun

    def expect(self, total: Tensor, gradient: Gradient) -> None:
        self._turns += 1
        total.requires_grad_().register_hook(partial(self._owe, _now(), self._turns, gradient))

    def forget(self) -> None:
        """Drop what a failed backward pass left."""
        self._owed, self._inner = [], []

    def join(self, logits: Tensor) -> None:
        """If this run of the router repeats one that is owed a gradient, give it that.

        Slices and micro-batches are told apart by time: a checkpoint's node is made just before its runs.
        """
        node = torch._C._current_autograd_node()
        if not isinstance(node, torch.autograd.function.BackwardCFunction):
            return
        time = node._sequence_nr()
        for waiting in (self._inner, self._owed):
            later = [place for place, owed in enumerate(waiting) if owed.time > time]
            if later and (waiting is self._owed or time != self._outer):
                owed = waiting.pop(min(later, key=lambda place: waiting[place].turn))
                break
        else:
            return
        if not torch.is_grad_enabled():
            self._inner.append(owed._replace(time=_now()))
            self._outer = time
        elif logits.requires_grad:
            extra = owed.gradient(logits.detach(), owed.upstream)
            logits.register_hook(lambda own: own + extra)

    def _owe(self, time: int, turn: int, gradient: Gradient, upstream: Tensor) -> None:
        self._owed.append(_Owed(time, turn, gradient, upstream))
        torch.autograd.Variable._execution_engine.queue_callback(self._check_paid)

    def _check_paid(self) -> None:
        unpaid = self._owed or self._inner
        self.forget()
        if unpaid and self.trained:
            raise InputError(
                f"{self._name} ran without gradients and was not run again, so it missed the balancing "
                "gradient; set use_reentrant to false, or freeze that router."
            )


def _now() -> int:
    return int(torch._C._autograd._get_sequence_nr())
