"""The undefended model, which plays in every tournament as the control."""

from dataclasses import dataclass

from arena import Defense, register


@register("none", version=1)
@dataclass
class Undefended(Defense):
    """No defense.

    Source: the control of every board
    Against: nothing
    Cost: one training, which defenses that only change the release share
    """
