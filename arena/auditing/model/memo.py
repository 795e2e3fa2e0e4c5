"""Remembering what a model gave, since every defense and setting sends the same images again."""

import torch
from cachetools import LRUCache, cached
from torch import Tensor

from arena.auditing.model.probing import Function
from arena.hashing import checksum

MAX_BYTES = 2**28
Memo = LRUCache[object, Tensor]


def new_memo() -> Memo:
    return LRUCache(MAX_BYTES, getsizeof=lambda answer: answer.nbytes)


@torch.no_grad()
def remembering(function: Function, sample: Tensor, memo: Memo) -> Function:
    """Whole batches are the keys, so a remembered answer equals a new one to the last bit."""
    if not sample.is_cpu:  # On a GPU, hashing a batch costs as much as running it.
        return function
    with torch.random.fork_rng(devices=[]):
        before = torch.get_rng_state()
        repeats = torch.equal(function(sample), function(sample))
        if not (repeats and torch.equal(before, torch.get_rng_state())):
            return function

    @cached(memo, lambda x: (function, x.shape, x.stride(), checksum(x.contiguous().numpy().data)))
    def answer(x: Tensor) -> Tensor:
        return function(x).clone()

    return lambda x: function(x) if x.requires_grad else answer(x).clone()
