"""The tracks there are. A new one is added here and nowhere else."""

from collections.abc import Sequence

from arena.api.attack import Attack
from arena.api.audit_views import AttributeView, LinkageView
from arena.engine.protocol.schema import Protocol
from arena.plugins.annotations import view_among
from arena.plugins.entrants import Entrant, resolve
from arena.plugins.registry import built_in_name
from arena.tracks.activations.track import ActivationTrack
from arena.tracks.classes.track import ClassTrack
from arena.tracks.forged.track import ForgedTrack
from arena.tracks.track import Track
from arena.tracks.training.track import TrainingTrack
from arena.tracks.watched.track import WatchedTrack

TRACKS: list[Track] = [
    ActivationTrack(),
    TrainingTrack(),
    ClassTrack(),
    WatchedTrack(),
    ForgedTrack(),
]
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
    """Return the first track on which the attack plays."""
    view = view_of(attack)
    return next((track for track in TRACKS if view in track.views), AuditsOnly())


def attacks_by_track(
    attacks: Sequence[Entrant[Attack]], protocol: Protocol
) -> dict[Track, list[Entrant[Attack]]]:
    """Return the tracks that these attacks make the protocol play, each with its attacks."""
    found = {t: [a for a in attacks if view_of(type(a.plugin)) in t.views] for t in TRACKS}
    required = {other for track in TRACKS if found[track] for other in track.requires}
    for track in TRACKS:
        if type(track) in required and track.default_attack and not found[track]:
            spec = built_in_name(track.default_attack)
            found[track] = resolve(Attack, [spec], protocol.defaults)
    return {track: own for track, own in found.items() if own and track.is_played(protocol)}
