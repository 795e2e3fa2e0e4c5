"""Remembering what a model gave, since every defense and setting sends the same images again."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from arena.hashing import checksum

MAX_BYTES = 2**28
Function = Callable[[Tensor], Tensor]


class Memo:
    """Whole batches are the keys, so an answer is the same to the last bit as a new one."""

    def __init__(self) -> None:
        self._answers: OrderedDict[tuple[object, ...], Tensor] = OrderedDict()
        self._bytes = 0

    @torch.no_grad()
    def around(self, function: Function, sample: Tensor) -> Function:
        """The function as it is if it is random, or on a GPU, where hashing would cost as much."""
        if not sample.is_cpu:
            return function
        with torch.random.fork_rng(devices=[]):
            before = torch.get_rng_state()
            repeats = torch.equal(function(sample), function(sample))
            if not (repeats and torch.equal(before, torch.get_rng_state())):
                return function

        def remembering(x: Tensor) -> Tensor:
            if x.requires_grad:
                return function(x)
            key = function, x.shape, x.stride(), checksum(x.contiguous().numpy().data)
            if key not in self._answers:
                self._answers[key] = function(x).clone()
                self._bytes += self._answers[key].nbytes
            self._answers.move_to_end(key)
            answer = self._answers[key].clone()
            while self._bytes > MAX_BYTES:
                self._bytes -= self._answers.popitem(last=False)[1].nbytes
            return answer

        return remembering
