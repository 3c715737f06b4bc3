"""What a Ray worker asks for, and how many of them a cluster can hold."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from parmap.execution.guards import usable_cpus

Resources: TypeAlias = dict[str, float]

_NAMES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


def requested_by(options: Mapping[str, Any]) -> Resources:
    """Return the resources in an actor's options."""
    request = {resource: options.get(name) for name, resource in _NAMES.items()}
    return {name: amount for name, amount in {**request, **(options.get("resources") or {})}.items() if amount}


def of_living_nodes() -> list[Resources]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def room_for(request: Resources, nodes: list[Resources]) -> int:
    """Return how many workers these nodes could hold."""
    return sum(
        min((int(node.get(name, 0) / amount + 1e-9) for name, amount in request.items()), default=usable_cpus())
        for node in nodes
    )


def describe(resources: Resources) -> str:
    shown = {name: amount for name, amount in resources.items() if not name.startswith(("node:", "object_store"))}
    return ", ".join(f"{name}={amount:g}" for name, amount in sorted(shown.items())) or "no resources"
