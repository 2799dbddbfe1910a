"""Detects output that ends in an exact loop.

The rule is vLLM's: for some length m between the two sizes, the last `m * min_count` tokens are
one block repeated. vLLM's detector tries every length in Python after every token, in the
scheduler, so its cost delays every request and a client's settings can raise it to milliseconds
per token. This one searches bytes at every 32nd token, in the frontend.
"""

from array import array
from collections.abc import Sequence

CHECK_EVERY = 32
_WIDTH = array("I").itemsize


class Detector:
    """Follows the output of one sequence. A `max_pattern_size` of 0 turns it off."""

    def __init__(self, min_pattern_size: int, max_pattern_size: int, min_count: int) -> None:
        self._shortest = max(min_pattern_size, 1) * _WIDTH
        self._longest = max_pattern_size * _WIDTH
        self._count = min_count
        self._enabled = self._shortest <= self._longest and min_count >= 2
        self._tail = bytearray()
        self._fed = 0

    @property
    def tokens_to_check(self) -> int:
        return CHECK_EVERY - self._fed % CHECK_EVERY

    def feed(self, new_token_ids: Sequence[int]) -> bool:
        """Take the tokens generated since the last call; true if the output now loops.

        The checks fall on the same tokens however the output is split between calls.
        """
        if not self._enabled:
            return False
        self._tail += array("I", new_token_ids)
        first_check = (self._fed // CHECK_EVERY + 1) * CHECK_EVERY
        self._fed += len(new_token_ids)
        if first_check > self._fed:
            return False
        looping = any(
            self._loops_at(len(self._tail) - (self._fed - position) * _WIDTH)
            for position in range(first_check, self._fed + 1, CHECK_EVERY)
        )
        del self._tail[: -self._longest * self._count]
        return looping

    def _loops_at(self, end: int) -> bool:
        tail = self._tail
        longest = min(self._longest, end // self._count)
        if longest < self._shortest:
            return False
        # A period can only be a distance at which the newest tokens occur again.
        newest = tail[end - self._shortest : end]
        lowest = end - self._shortest - longest
        found = tail.rfind(newest, lowest, end - self._shortest)
        while found >= 0:
            period = end - self._shortest - found
            start = end - period * self._count
            if period % _WIDTH == 0 and tail.startswith(tail[start + period : end], start):
                return True
            found = tail.rfind(newest, lowest, found + self._shortest - 1)
        return False
