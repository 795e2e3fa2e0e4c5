"""Checks on a Ray cluster before any work, for faults that Ray would answer by waiting."""

import uuid
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from arena.engine.runners.installation import installation
from arena.engine.stages.execution import Request
from arena.engine.stages.stage import Kind
from arena.errors import InputError, require
from arena.store.volume import Volume

PROBE_SECONDS = 120


def worker_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def unmet(requests: Mapping[Kind, Request]) -> str | None:
    """Why some request fits no single live node, if so."""
    sizes = {(n["Resources"]["CPU"], n["Resources"].get("GPU", 0)) for n in worker_nodes()}
    for kind, request in requests.items():
        if not any(request.cpu <= cpu and request.gpu <= gpu for cpu, gpu in sizes):
            offered = "; ".join(f"{cpu:g} CPU and {gpu:g} GPU" for cpu, gpu in sorted(sizes))
            return (
                f"resources.{kind} asks for {request.cpu} CPU and {request.gpu:g} GPU, which no "
                f"node has (nodes: {offered or 'none'}). Ask for less, or set "
                "resources.autoscaling=true if the cluster can grow"
            )
    return None


def check_nodes(volume: Volume) -> None:
    """Every node that can run a stage must have this arena and see this store."""
    location, marker = volume.portable_location, f"probes/{uuid.uuid4().hex}"
    expected = installation()

    # Nested, so that it travels by value to a node that has no arena at all.
    def probe() -> str | None:
        try:
            from arena.engine.runners.installation import installation
            from arena.store.volume import Volume
        except ImportError as error:
            return f"cannot import the arena ({error}); install version {expected} there"
        if installation() != expected:
            return f"has arena {installation()}, but this machine has {expected}"
        try:
            if Volume(location).read(marker) is None:
                return "cannot see the store; set store to a shared folder or an s3:// URI"
            Volume(location).write(marker, b"")
        except Exception as error:
            return f"cannot use the store: {error}"
        return None

    volume.write(marker, b"")
    try:
        task = ray.remote(num_cpus=0, max_retries=0)(probe)
        probes = {
            task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(): f"The node {node['NodeManagerAddress']} ({node['NodeID'][:8]})"
            for node in worker_nodes()
        }
        late = (
            ray.wait(list(probes), num_returns=len(probes), timeout=PROBE_SECONDS)[1]
            if probes
            else []
        )
        for answer, node in probes.items():
            require(answer not in late, f"{node} did not answer within {PROBE_SECONDS} s")
            try:
                problem = ray.get(answer)
            except ray.exceptions.RayError as error:
                raise InputError(f"{node} cannot run a task: {error}") from error
            require(problem is None, f"{node} {problem}")
    finally:
        volume.remove(marker)
