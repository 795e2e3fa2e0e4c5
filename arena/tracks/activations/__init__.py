"""A curious server rebuilds each private image from what crossed the cut."""
