"""An engine's paged KV memory, counted without touching each request on each step.

Memory is in units: one block of one layer. Layers that attend to everything grow with a request. Those
with a sliding window take their most at the start, as do all layers where outputs are reserved.
"""

from collections import OrderedDict
from operator import mul
from typing import NamedTuple

from shardwise.serving.request import Request


class Paging(NamedTuple):
    units: int  # that the engine has
    block_size: int
    full_layers: int
    window_layers: int = 0
    window: int = 0
    lookahead: int = 0  # tokens of room for drafts
    reserve_output: bool = False
    hash_tokens: int = 512

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def most_units(self, tokens: int, hashes: int = 0) -> int:
        """What a request that reaches so many tokens holds in the end."""
        own = self.blocks(tokens - hashes * self.hash_tokens + self.lookahead) + hashes * self.blocks(
            self.hash_tokens
        )
        return self.full_layers * own + self.window_layers * self.blocks(
            min(tokens + self.lookahead, self.window)
        )


class Blocks:
    """Decoding requests grow together, by the engine's clock, so only their places in a block matter."""

    def __init__(self, paging: Paging) -> None:
        self.paging = paging
        self.growth = 0 if paging.reserve_output else paging.full_layers  # units for each further block
        self.fixed = 0  # units that do not grow: requests' own, and the prefix blocks in use
        self._growing = 0  # how many requests grow
        self._tokens = 0  # their own tokens, less the clock
        self._phases = [0] * paging.block_size  # how many of those counts leave each remainder
        self._padding = [-tokens % paging.block_size for tokens in range(2 * paging.block_size)]
        self._hash_units = paging.full_layers * paging.blocks(paging.hash_tokens)
        self._users: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # prefix blocks that nobody uses, oldest first

    def used(self, clock: int) -> int:
        """Units in use during a step that starts at this clock."""
        size = self.paging.block_size
        shift = clock % size
        padding = sum(map(mul, self._phases, self._padding[shift : shift + size]))
        return self.fixed + self.growth * ((self._tokens + self._growing * clock + padding) // size)

    def about_used(self, clock: int) -> float:
        """Without the unfilled ends of growing requests' blocks."""
        return self.fixed + self.growth * (self._tokens + self._growing * clock) / self.paging.block_size

    def has_room(self, clock: int, units: int = 0) -> bool:
        free = self.paging.units - units
        return self.about_used(clock) + self.growth * self._growing <= free or self.used(clock) <= free

    def overflow_clock(self, clock: int) -> int:
        """The first clock at which the growing requests no longer fit. They fit now, and there are some."""
        size = self.paging.block_size
        rounds, spare = divmod((self.paging.units - self.used(clock)) // self.growth, self._growing)
        clock += rounds * size
        while spare >= 0:  # a request whose last block is full takes another at the next tick
            spare -= self._phases[-clock % size]
            clock += 1
        return clock

    def admit(self, request: Request, clock: int, final_tokens: int) -> int | None:
        """Take blocks for all that a request knows. Returns how many of its tokens were cached."""
        paging, hashes, users = self.paging, request.hashes, self._users
        tokens = (final_tokens if paging.reserve_output else request.tokens) - len(
            hashes
        ) * paging.hash_tokens
        units = paging.full_layers * paging.blocks(tokens + paging.lookahead)
        if paging.window_layers:
            units += paging.window_layers * paging.blocks(min(final_tokens + paging.lookahead, paging.window))
        new_units = self._hash_units * sum(each not in users for each in hashes) if hashes else 0
        if not self.has_room(clock, units + new_units):
            return None
        request.units = units
        self.fixed += units + new_units
        hits = (
            next(
                (index for index, each in enumerate(hashes) if each not in users and each not in self.idle),
                len(hashes),
            )
            if hashes
            else 0
        )
        for each in hashes:
            users[each] = users.get(each, 0) + 1
            self.idle.pop(each, None)
        self.evict(clock)
        return hits * paging.hash_tokens

    def start_growing(self, request: Request, held_tokens: int) -> None:
        """The request starts to decode; `admit` gave it blocks for `held_tokens`."""
        if self.growth:
            paging = self.paging
            extra = paging.lookahead - len(request.hashes) * paging.hash_tokens
            moved = self.growth * paging.blocks(held_tokens + extra)
            request.units -= moved
            self.fixed -= moved
            self._count(request.tokens + extra, 1)

    def release(self, request: Request, growing: bool) -> None:
        if growing and self.growth:
            self._count(
                request.tokens + self.paging.lookahead - len(request.hashes) * self.paging.hash_tokens, -1
            )
        self.fixed -= request.units
        for each in reversed(request.hashes):  # so that a prefix's end is evicted before its start
            self._users[each] -= 1
            if not self._users[each]:
                del self._users[each]
                self.idle[each] = None
                self.fixed -= self._hash_units

    def evict(self, clock: int) -> None:
        """Forget the idle prefix blocks whose memory is now in use."""
        if self.idle:
            room = self.paging.units - self.used(clock)
            while self.idle and len(self.idle) * self._hash_units > room:
                self.idle.popitem(last=False)

    def _count(self, tokens: int, sign: int) -> None:
        self._growing += sign
        self._tokens += sign * tokens
        self._phases[tokens % self.paging.block_size] += sign
