"""The tracks there are. A new one is added here and nowhere else."""

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.plugins.annotations import view_among
from arena.tracks.activations.track import ActivationTrack
from arena.tracks.classes.track import ClassTrack
from arena.tracks.forged.track import ForgedTrack
from arena.tracks.track import Track
from arena.tracks.watched.track import WatchedTrack

TRACKS: list[Track] = [ActivationTrack(), ClassTrack(), WatchedTrack(), ForgedTrack()]
GUIDE = TRACKS[0]
"""Tries the settings of a tuned defense, which then plays every track at the one chosen."""


class AuditsOnly(Track):
    """Attacks that draw no picture. `arena.auditing` plays them, and no tournament does."""

    name = "audit"
    views = (LinkageView, AttributeView)


def view_of(attack: type[Attack]) -> type:
    """An attack that names no view gets the first view of the first track."""
    return view_among(attack, [view for track in (*TRACKS, AuditsOnly()) for view in track.views])


def track_of(attack: type[Attack]) -> Track:
    view = view_of(attack)
    return next((track for track in TRACKS if view in track.views), AuditsOnly())
