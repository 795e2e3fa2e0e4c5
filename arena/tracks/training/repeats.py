"""A server gets each image once an epoch, and matches the repeats.

Averaging them takes fresh noise away. Subtracting them takes away noise that repeats too.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from arena.api.images import Images
from arena.training.augment import augment
from arena.training.deployment import Sender, in_batches

MATCHING_PASSES = 2
MOST_VALUES = 2**27
"""Large messages are matched among fewer images, which only helps the attacker."""


class _Combination(nn.Module):
    def __init__(
        self, senders: Sequence[nn.Module], augmentation: Collection[str], subtracts: bool
    ) -> None:
        super().__init__()
        self.senders, self.subtracts = nn.ModuleList(senders), subtracts
        # To subtract, the server picks repeats that happened to be augmented alike.
        self.augmentation = () if subtracts else augmentation

    def each(self) -> list[Callable[[Tensor], Tensor]]:
        """The last message shows the image that is scored, and the others crop or flip it."""
        *earlier, last = self.senders
        return [last, *(partial(self._augmented, send) for send in reversed(earlier))]

    def _augmented(self, send: nn.Module, x: Tensor) -> Tensor:
        return send(augment(x, self.augmentation))  # type: ignore[no-any-return]

    def of(self, last: Tensor, mean: Tensor) -> Tensor:
        return last - mean if self.subtracts else mean

    def forward(self, x: Tensor) -> Tensor:
        messages = torch.stack([send(x) for send in self.each()])
        return self.of(messages[0], messages.mean(0))


class Combined(Sender):
    """The mean of several epochs' messages of one image, or else the last one less that mean.

    An attack trains through it.
    """

    def __init__(
        self, senders: Sequence[Sender], augmentation: Collection[str], subtracts: bool
    ) -> None:
        clients = _Combination([send.client for send in senders], augmentation, subtracts)
        super().__init__(clients, senders[-1].parts)
        self.combination, self.last = _Combination(senders, augmentation, subtracts), senders[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.combination.forward(x)

    def message(self, x: Tensor) -> Tensor:
        return self.last.message(x)


@torch.no_grad()
def received(send: Sender, crowd: Images, count: int) -> Tensor:
    """Return what a server holds of the first `count` images of the crowd.

    It is told each message's label, but not which messages show the same image.
    """
    held = in_batches(send, crowd[:count].floats())
    if isinstance(send, Combined):
        senders = send.combination.each()
        for label in crowd.labels[:count].unique():
            members = (crowd.labels == label).nonzero()[:, 0]
            room = MOST_VALUES // (held[0].numel() * len(senders))
            members = members[: max(room, int((members < count).sum()))]
            images, wanted = crowd[members].floats(), members < count
            epochs = [in_batches(one, images) for one in senders]
            held[members[wanted]] = send.combination.of(epochs[0], matched_means(epochs))[wanted]
    return held


def matched_means(epochs: Sequence[Tensor]) -> Tensor:
    """Average each of the first epoch's messages with its match in each of the other epochs.

    An epoch is assigned to the sums of all the others, so the order of its rows gives no help.
    """
    from scipy.optimize import linear_sum_assignment  # It is slow to import.

    total, taken = epochs[0].clone(), dict[int, Tensor]()
    for _ in range(MATCHING_PASSES):
        for number, messages in enumerate(epochs[1:]):
            total -= taken.get(number, 0)
            # Shuffling breaks ties at random. Products order assignments as distances do.
            shuffled = messages[torch.randperm(len(messages), device=messages.device)]
            likeness = (total - total.mean(0)).flatten(1) @ shuffled.flatten(1).T
            _, order = linear_sum_assignment(likeness.cpu().numpy(), maximize=True)
            taken[number] = shuffled[order.tolist()]
            total += taken[number]
    return total / len(epochs)
