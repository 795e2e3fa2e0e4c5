"""Trying a plugin in seconds, in a tournament of token size."""

import difflib
import inspect
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from arena.api.attack import Attack
from arena.api.dataset import Dataset
from arena.api.defense import HOOKS, Defense, overrides, parts, training_parts
from arena.api.model import Model
from arena.api.score import Score
from arena.attacks.fsha import Fsha
from arena.auditing.planning.trial import trial_plan
from arena.engine.planning.planner import Plan
from arena.engine.planning.resolution import Choices, resolve_variants
from arena.engine.protocol.loading import load_protocol
from arena.engine.protocol.studies import read_variants
from arena.engine.stages.execution import Request, execute
from arena.engine.stages.release import Release
from arena.engine.stages.stage import AnyStage, StageInputs, lineage
from arena.errors import InputError, explain, location, require
from arena.plugins import registry
from arena.plugins.entrants import Entrant, instantiate, resolve
from arena.plugins.gradients import gradient_faults
from arena.plugins.identity import label
from arena.plugins.importing import load_file
from arena.plugins.strength import idle_strengths
from arena.plugins.trained import trained_part
from arena.seeding import stream
from arena.store.cache import StageCache
from arena.store.volume import Volume
from arena.tracks.catalogue import AuditsOnly, track_of
from arena.training.hooks import release_checked

_BATCH = 8
_SERVING_HOOKS = ("server_restore", "labels_to_send", "setup", "fit", "guarantee")
_ACTING_HOOKS = [hook for hook in HOOKS if hook not in _SERVING_HOOKS]
_STATE_ADVICE = (
    "Keep state in tensors, numbers, modules and optimizers on self, and name all that a loop "
    "changes in ctx.repeat"
)


class _Preempted(BaseException):
    pass


def check(plugin: Any) -> None:
    """Raise AssertionError, saying what to fix, unless the plugin is sound.

    `plugin` is an instance, a class, a SPEC, or the path of a file whose plugins are all tried.
    """
    found = [f"{name}: {fault}" for name, own in candidates(plugin) for fault in faults(own)]
    if found:
        raise AssertionError("\n".join(found))


def candidates(source: Any, kind: type | None = None) -> list[tuple[str, Any]]:
    """Labelled instances. Built-ins, and the plugins that extend them, get token budgets."""
    budgets = load_protocol("smoke", shadowed=registry.shadowed()).defaults
    if isinstance(source, Path) or (isinstance(source, str) and source.endswith(".py")):
        module = load_file(Path(source)).__name__
        tables: list[dict[str, type]] = [registry.registered(k) for k in registry.KINDS]
        classes = [c for table in tables for c in table.values() if c.__module__ == module]
        require(
            bool(classes), f'{source} registers no plugin; put @register("name") above its class'
        )
        return [pair for plugin in classes for pair in candidates(plugin)]
    if isinstance(source, type):
        registry.kind_of(source)
        inherited = [budgets.get(registry.name_of(base), {}) for base in reversed(source.__mro__)]
        own = {field.name for field in fields(source)}
        arguments = {k: v for budget in inherited for k, v in budget.items() if k in own}
        return [(registry.name_of(source), instantiate(source, arguments))]
    if not isinstance(source, str):
        registry.kind_of(type(source))
        return [("+".join(map(label, parts(source))), source)]
    name = source.partition("(")[0].strip()
    kind = kind or next((k for k in registry.KINDS if name in registry.registered(k)), Defense)
    entrants: list[Entrant[Any]] = resolve(kind, [source], budgets)
    return [(entrant.label, entrant.plugin) for entrant in entrants]


def faults(plugin: Any) -> list[str]:
    require(
        not (isinstance(plugin, Defense) and trained_part(plugin)),
        "A trained model fits only its own board. arena run checks it before any attack, and so "
        "does arena run --dry-run",
    )
    if isinstance(plugin, Defense) and (idle := list(_idle_parts(plugin))):
        return idle
    with tempfile.TemporaryDirectory() as folder:
        caches = [StageCache(Volume(Path(folder, name))) for name in "abcd"]
        try:
            plan = _plan(plugin, caches[0])
        except InputError as error:
            return [str(error)]
        first, second, resumed, on_gpu = (_Trial(plan, cache) for cache in caches)
        if error_text := first.play():
            return [error_text]
        found: list[str] = []
        # The other trials stay on the CPU, since only there does a seed repeat exactly.
        if torch.cuda.is_available() and (error_text := on_gpu.play(gpu=1)):
            found.append(f"On the GPU: {error_text}")
        if isinstance(plugin, Defense | Model):
            try:
                found += first.inspect_defense(list(plan.groups.values())[-1].release)
            except Exception as error:
                found.append(explain(error))
        where = _definition(plugin)
        if isinstance(plugin, Defense) and not found:
            found += idle_strengths(plan)
        if second.play() or second.fingerprints() != first.fingerprints():
            found.append(
                f"{where}: the same seed gave two different results. Draw from the global "
                "generators of torch, numpy or random, and keep no state outside the instance"
            )
        elif (
            failure := resumed.play(preempt=True)
        ) or resumed.fingerprints() != first.fingerprints():
            found.append(
                f"{where}: an interrupted run does not resume to the same result. "
                + (failure or _STATE_ADVICE)
            )
        return found


def _definition(plugin: Any) -> str:
    kind = type(parts(plugin)[0])
    methods = [member for member in vars(kind).values() if inspect.isfunction(member)]
    written = [location(m) for m in methods if not m.__name__.startswith("__")]
    return written[0] if written else kind.__name__


def _idle_parts(defense: Defense) -> Iterator[str]:
    for part in parts(defense):
        if overrides(part, *_ACTING_HOOKS) or registry.name_of(type(part)) == "none":
            continue
        close = [
            f" Should {name} be {hook}?"
            for name in vars(type(part))
            for hook in difflib.get_close_matches(name, HOOKS, n=1)
            if name not in HOOKS
        ]
        own = [f"{hook}()" for hook in HOOKS if overrides(part, hook)]
        fault = "it overrides no hook, so it does nothing."
        if own:
            fault = (
                f"it has only {' and '.join(own)}, which never run without a hook that acts, such "
                "as release() or loss(), so it does nothing."
            )
        yield f"{_definition(part)}: {fault}{''.join(close)}"
    for part in parts(defense):
        if (
            overrides(part, "fit")
            and overrides(part, *_ACTING_HOOKS)
            and not overrides(part, "release")
        ):
            yield f"{location(part.fit)}: fit() never runs, since it serves only release()"


def _plan(plugin: Any, cache: StageCache) -> Plan:
    if isinstance(plugin, Attack) and isinstance(track_of(type(plugin)), AuditsOnly):
        return trial_plan(plugin, cache)
    # Only a defense that shapes training does anything new on the training track.
    in_training = isinstance(plugin, Defense) and training_parts(plugin)
    settings: dict[str, Any] = {"activations.epochs": [2] if in_training else []}
    choices: dict[str, Any] = {"defenses": [], "attacks": [registry.built_in_name("linear")]}
    if isinstance(plugin, Defense):
        choices["defenses"] = [plugin]
        if any(overrides(part, "judge_gradient") for part in parts(plugin)):
            choices["attacks"] = [registry.name_of(Fsha)]
    elif isinstance(plugin, Attack):
        choices["attacks"] = [plugin]
        extra = {"name": registry.built_in_name("strided"), "width": 0.25}
        settings["classes.extra_models"] = [extra] * plugin.targets
    elif isinstance(plugin, Score):
        choices["scores"], settings["data.size"] = [plugin], 32
    elif isinstance(plugin, Dataset):
        choices["data"], settings["classes.private"] = plugin, None
    else:
        choices["model"] = plugin
        settings |= {"model.cut": 1, "data.size": 32}
    return Plan(resolve_variants(read_variants("smoke", settings), Choices(**choices), None), cache)


@dataclass(frozen=True)
class _Trial:
    plan: Plan
    results: StageCache

    @property
    def stages(self) -> list[AnyStage]:
        """The client alone is left out, since it runs no plugin that the others do not."""
        controls = filter(None, (group.client_alone for group in self.plan.groups.values()))
        skipped = {stage.key for stage in lineage(*controls)}
        return [stage for key, stage in self.plan.stages.items() if key not in skipped]

    def play(self, preempt: bool = False, gpu: float = 0) -> str | None:
        splits = self.plan.resolved.splits
        for stage in self.stages:

            def cut_short(share: float, key: str = stage.key) -> None:
                if self.results.load_checkpoint(key):
                    raise _Preempted

            if preempt:
                with suppress(_Preempted):
                    execute(stage, splits, self.results, Request(checkpoint_seconds=0), cut_short)
            if self.results.is_intact(stage.key):
                continue
            if error := execute(stage, splits, self.results, Request(gpu=gpu)):
                return error
        return None

    def fingerprints(self) -> list[str | None]:
        """Checksums of the activations sent, the images recovered and their scores."""
        keys = [stage.key for stage in self.stages if stage.kind in ("attack", "score")]
        stage_results = map(self.results.stage_result, keys)
        return [
            f"{one.tensors} {one.values.get('scores')}" if one else None for one in stage_results
        ]

    def inspect_defense(self, release: Release) -> Iterator[str]:
        inputs = StageInputs(self.plan.resolved.splits, self.results)
        data = inputs.images("private")
        victim = release.deploy(inputs, data, fresh=False)
        x = data[:_BATCH].floats()
        others = torch.cat([x[:1], data[_BATCH : 2 * _BATCH - 1].floats()])
        for part in victim.send.parts:
            with torch.no_grad():
                sent = []
                for batch in (x, x, others):
                    with stream("check"):
                        sent.append(release_checked(part, victim.model.client(batch), batch)[0])
            if torch.equal(sent[0], sent[1]) and not torch.allclose(sent[0], sent[2], 1e-3, 1e-5):
                yield (
                    f"{location(part.release)}: what is sent for an image depends on the others "
                    "in its batch. Take statistics per image, as in z.flatten(1).std(1)"
                )
        if training_parts(release.train.phase.defense):
            with stream("check"):
                yield from gradient_faults(release.train.federation(inputs))
