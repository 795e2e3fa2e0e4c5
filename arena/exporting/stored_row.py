"""What the store holds of one row: its weights, its images and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors.numpy import load

from arena.errors import InputError, require, unknown
from arena.ranking.boards import Board, boards_of, place_of
from arena.ranking.commands import replay_advice
from arena.ranking.selection import by_track, names
from arena.ranking.standings import Row, Standing
from arena.ranking.studies import described, differences
from arena.store.output import StoredBoard
from arena.store.records import Match

_PER_IMAGE = "per_image/"


@dataclass(frozen=True)
class StoredRow:
    played: StoredBoard
    board: Board
    standing: Standing
    row: Row

    def match(self, seed: int) -> Match:
        """One that used the model of this seed. A stale attack leaves the model as it was."""
        done = {match.seed: match for match in self.standing.matches if match.status == "done"}
        if not done:
            raise InputError(f"{self.standing.name} has no finished match: {self.row['reason']}")
        if seed not in done:
            raise unknown(f"seed of {self.standing.name}:", seed, sorted(done))
        return done[seed]

    def content(self, key: str) -> bytes | None:
        cache = self.played.output.results
        stage_result = cache.stage_result(key)
        return cache.tensors(key, stage_result) if stage_result else None

    def training(self, seed: int) -> bytes:
        """What the last phase of training left. Its curves are the ones that the price repeats."""
        cache, stages = self.played.output.results, self.match(seed).stages
        stage_results = {key: found.values for key in stages if (found := cache.stage_result(key))}
        curves = stage_results.get(stages[1], {}).get("curves")
        for key, values in stage_results.items():
            is_training = "accuracy" not in values and curves and values.get("curves") == curves
            if is_training and (content := self.content(key)):
                return content
        raise self.missing("the model")

    def missing(self, what: str) -> InputError:
        standing = self.standing
        needed = standing.opponents if standing.missing else [standing.strongest]
        attacks = [standing.roster.entries[version] for version, _ in needed]
        entries, seeds = [self.standing.entry, *attacks], 1 + self.standing.seeds[-1]
        advice = replay_advice(self.played.info, place_of(self.played.output), entries, seeds)
        return InputError(f"The store lacks {what} of {self.standing.name}. {advice}")

    def _arrays(self, keys: Sequence[str], name: str) -> dict[str, np.ndarray]:
        """The tensors of the first of these stages to have one whose name starts so."""
        for content in filter(None, map(self.content, keys)):
            arrays = load(content)
            if any(own.startswith(name) for own in arrays):
                return arrays
        raise self.missing("the attacked images and their reconstructions")

    @property
    def has_images(self) -> bool:
        """Whether its track keeps the attack's images, as the class track once did not."""
        return bool({"mse", "recognition"} & self.board.track.by_name.keys())

    @property
    def _matches(self) -> Sequence[Match]:
        name, track_info = self.standing.name, self.board.track
        require(self.standing.is_scored, f"{name} is {self.row['status']}: {self.row['reason']}")
        require(
            self.has_images,
            f"The {track_info.name} track kept no images when this board was played; run it again",
        )
        return self.standing.result.matches

    def reconstructions(self) -> dict[str, np.ndarray]:
        seeds = []
        for match in self._matches:
            victims = self._arrays(match.stages[:2], "labels")
            found = self._arrays(match.attack_stages, "reconstructions")["reconstructions"]
            # A class attack aims at no particular image, so it has no originals.
            real = {n: victims[n].astype(np.float32) / 255 for n in victims.keys() & {"originals"}}
            seeds.append(
                {
                    **real,
                    "reconstructions": found.astype(np.float32),
                    "labels": victims["labels"],
                    "seeds": np.full(len(found), match.seed),
                }
            )
        return {name: np.concatenate([seed[name] for seed in seeds]) for name in seeds[0]}

    def per_image(self) -> list[dict[str, Any]]:
        rows = []
        for match in self._matches:
            arrays = self._arrays(match.stages[:1], _PER_IMAGE)
            columns = (column.name for column in self.board.track.columns)
            scores = {
                n: arrays[_PER_IMAGE + n].tolist() for n in columns if _PER_IMAGE + n in arrays
            }
            for image, label in enumerate(self._arrays(match.stages[:2], "labels")["labels"]):
                row = {
                    "seed": match.seed,
                    "image": image,
                    "class": self.board.info.class_names[label],
                }
                rows.append(row | {name: values[image] for name, values in scores.items()})
        return rows


def one_board(run: Sequence[StoredBoard], board: str | None) -> StoredBoard:
    by_id = {played.info.id: played for played in run}
    if board is not None and board not in by_id:
        raise unknown("board", board, by_id)
    if board is None and len(run) > 1:
        keys = differences([played.info for played in run])
        listed = "; ".join(f"{one} ({described(own)})" for one, own in keys.items())
        raise InputError(f"The last run was a study. Choose its board with --board ID: {listed}")
    return by_id[board] if board else run[0]


def find(run: Sequence[StoredBoard], label: str, track: str | None, board: str | None) -> StoredRow:
    """The row with this label, or the only one that it names as a filter."""
    played = one_board(run, board)
    (own,) = by_track(boards_of(played), track)[0]
    rows = list(zip(own.standings, own.rows, strict=True))
    found = [pair for pair in rows if pair[0].name == label]
    found = found or [pair for pair in rows if names(label, pair[0].entry)]
    if len(found) != 1:
        what = "one defense among those called" if found else "defense on this board:"
        raise unknown(what, label, [standing.name for standing, _ in found or rows])
    return StoredRow(played, own, *found[0])
