"""Choosing the engine for a request."""

from collections.abc import Sequence

from shardwise.serving.blocks import Paging
from shardwise.serving.deployment import Router
from shardwise.serving.request import Request

_WORTHWHILE_PREFIX = 0.3  # of a prompt: a shorter match is a system prompt that every engine soon has
_SLACK = 8  # requests by which a prefix's engine may be busier than 1.5 times the idlest


class Balancer:
    """An engine's load is the number of requests that were sent to it and have not left it."""

    def __init__(self, policy: Router, pagings: Sequence[Paging], holds_output: bool) -> None:
        self._policy, self._pagings, self._holds_output = policy, pagings, holds_output
        self._kinds = list(dict.fromkeys(pagings))
        self.loads = [0] * len(pagings)
        self._last = -1
        self._homes: dict[int, int] = {}  # the engine that each prefix block was last sent to

    def can_hold(self, request: Request) -> bool:
        return any(self._fits(request, paging) for paging in self._kinds)

    def choose(self, request: Request) -> int:
        """Among the engines that can hold the request; the first of equals."""
        loads = self.loads
        if len(self._kinds) > 1:
            loads = [
                load if self._fits(request, paging) else 2**62
                for load, paging in zip(loads, self._pagings, strict=True)
            ]
        if self._policy == "round-robin":
            choice = (self._last + 1) % len(loads)
            while loads[choice] == 2**62:
                choice = (choice + 1) % len(loads)
            self._last = choice
        else:
            choice = loads.index(min(loads))
        if self._policy == "prefix-aware" and request.hashes:
            known = [self._homes[each] for each in request.hashes if each in self._homes]
            if (
                len(known) > _WORTHWHILE_PREFIX * len(request.hashes)
                and loads[known[-1]] <= 1.5 * loads[choice] + _SLACK
            ):
                choice = known[-1]
            self._homes.update(dict.fromkeys(request.hashes, choice))
        self.loads[choice] += 1
        return choice

    def _fits(self, request: Request, paging: Paging) -> bool:
        tokens = request.input_tokens + self._holds_output * request.output_tokens
        return paging.most_units(tokens, len(request.hashes)) <= paging.units
