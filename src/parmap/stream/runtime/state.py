"""The format of `state_dict()`, and the checks that a state belongs to a stream. Users store it: see `VERSION`.

version, epoch
position    None at the start; else each step's place, with its input's nested in it
finished    the iterator reached the end
plan        one entry for each step, inputs first: its text, digests of its data or function, a Hub's commit
seeds       those that were drawn because the user gave none
nodes       [rank, world size] for each split_dataset_by_node
loader      None, or [worker, number of workers, split late] for a state made in a torch loader's worker
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from parmap.alerts import warn
from parmap.errors import DataFileError
from parmap.stream.core.cursor import State
from parmap.stream.core.plan import Step, rewrite, walk
from parmap.stream.core.randomness import Seed
from parmap.stream.core.signature import PYTHON, Signature, summarize
from parmap.stream.runtime.stage import Apply
from parmap.stream.sources.generator import GeneratorReader
from parmap.stream.sources.step import SourceStep
from parmap.stream.steps.function import FunctionOperation
from parmap.stream.steps.interleave import Interleave
from parmap.stream.steps.shuffle import Shuffle
from parmap.stream.steps.stride_shard import StrideShard

VERSION = 2
"""Version 1 lacks "functions" and "settings" in the entries of the plan, and is read too."""


@dataclass(frozen=True)
class Checkpoint:
    epoch: int
    position: State = None
    is_finished: bool = False
    loader: tuple[int, int, bool] | None = None


def drawn_seeds(plan: Step) -> list[int]:
    return [step.seed.value for step in walk(plan) if isinstance(step, Shuffle | Interleave) and step.seed.is_drawn]


def with_seeds(plan: Step, seeds: list[int]) -> Step:
    """Return the plan as if these had been its `drawn_seeds`."""
    remaining = iter(seeds)

    def reseed(step: Step) -> Step:
        if isinstance(step, Shuffle | Interleave) and step.seed.is_drawn:
            return replace(step, seed=Seed(next(remaining), is_drawn=True))
        return step

    return rewrite(plan, reseed)


def _node_splits(plan: Step) -> list[StrideShard]:
    return [step for step in walk(plan) if isinstance(step, StrideShard) and step.to_nodes]


def signature_of(step: Step) -> Signature | None:
    """Return that of the user's function or generator, if the step has one."""
    if isinstance(step, Apply) and isinstance(step.operation, FunctionOperation):
        return step.operation.signature
    return step.reader.signature if isinstance(step, SourceStep) and isinstance(step.reader, GeneratorReader) else None


def _summary_of(step: Any) -> dict[str, Any]:
    return summarize((step.operation if isinstance(step, Apply) else step.reader).roots())


def describe(plan: Step) -> str:
    """Return the part of a state that is the same at every position, as JSON."""
    entries = []
    for step in walk(plan):
        entry: dict[str, Any] = {"step": step.describe()}
        if isinstance(step, SourceStep) and (identity := step.reader.identity()):
            entry["data"] = list(identity.values())
            entry |= {"commit": step.reader.commit} if step.reader.commit else {}
        if signature := signature_of(step):
            entry |= {"code": signature.code, "values": signature.values, **_summary_of(step)}
        if entry["step"]:
            entries.append(entry)
    nodes = [[step.index, step.num_shards] for step in _node_splits(plan)]
    return json.dumps({"plan": entries, "python": PYTHON, "seeds": drawn_seeds(plan), "nodes": nodes})


def save(description: str, checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": checkpoint.epoch,
        "position": json.loads(json.dumps(checkpoint.position)),
        "finished": checkpoint.is_finished,
        "loader": checkpoint.loader and list(checkpoint.loader),
        **json.loads(description),
    }


def load(plan: Step, state: Any) -> tuple[Step, Checkpoint]:
    """Check a state, and return it with the plan that it continues: this one, with the seeds that were drawn then."""
    if not isinstance(state, Mapping) or "version" not in state:
        is_hf = isinstance(state, Mapping) and "examples_iterable" in state
        kind = "from Hugging Face datasets, whose order of rows is another" if is_hf else "not a stream's state"
        raise ValueError(f"This is {kind}. load_state_dict takes what state_dict() of a parmap stream returned.")
    if state["version"] not in (1, VERSION):
        raise ValueError(
            f"This state has format version {state['version']!r}, and this parmap reads versions up to {VERSION}. "
            "Upgrade parmap."
        )
    if missing := {"epoch", "position", "finished", "loader", "plan", "python", "seeds", "nodes"} - state.keys():
        raise ValueError(f"This state is incomplete: it lacks {sorted(missing)}.")
    _check_steps([step for step in walk(plan) if step.describe()], state)
    _check_nodes(plan, iter(state["nodes"]))
    position, loader = json.loads(json.dumps(state["position"])), state["loader"] and tuple(state["loader"])
    return with_seeds(plan, state["seeds"]), Checkpoint(state["epoch"], position, state["finished"], loader)


def _check_steps(steps: list[Step], state: Mapping[str, Any]) -> None:
    for number, (step, entry) in enumerate(zip_longest(steps, state["plan"]), 1):
        ours, theirs = step.describe() if step else "nothing", entry["step"] if entry else "nothing"
        if ours != theirs:
            raise ValueError(
                f"This state is from another plan: step {number} was {theirs}, and in this stream it is {ours}. "
                "Build the stream as it was when the state was saved."
            )
    for number, (step, entry) in enumerate(zip(steps, state["plan"], strict=True), 1):
        identity = step.reader.identity() if isinstance(step, SourceStep) else {}
        for (name, now), before in zip(identity.items(), entry.get("data", ()), strict=False):
            if now != before:
                pinning = f", or load the dataset at its commit {entry['commit']}" if "commit" in entry else ""
                raise DataFileError(
                    f"This state is from other data: {name} changed since it was saved, so its position may name "
                    f"other rows. Start the stream from its beginning{pinning}."
                )
        if signature := signature_of(step):
            _check_function(step, signature, entry, number, compares_code=state["python"] == PYTHON)


def _check_function(
    step: Step, signature: Signature, entry: Mapping[str, Any], number: int, *, compares_code: bool
) -> None:
    where, now = f"step {number}, {entry['step']}", _summary_of(step)
    refusal = f"This state is from another plan: the code of the function in {where}, has changed"
    advice = "Build the stream as it was when the state was saved"
    if compares_code and signature.code != entry["code"]:
        raise ValueError(f"{refusal}. {advice}.")
    before = entry.get("functions", now["functions"]) if compares_code else now["functions"]
    gone = sorted({before[form] for form in before.keys() - now["functions"].keys()})
    new = sorted({now["functions"][form] for form in now["functions"].keys() - before.keys()})
    # An edit does both. A function that only comes or goes may belong to something that is loaded at its first use.
    if gone and new:
        raise ValueError(
            f"{refusal}, in {', '.join(gone)}. {advice}. If the edit cannot change the rows, first run "
            f"`del state['plan'][{number - 1}]['functions']`."
        )
    settings = entry.get("settings", {})
    names = gone + new + [name for name, form in settings.items() if now["settings"].get(name, form) != form]
    if names or signature.values != entry["values"]:
        listed = f" ({', '.join(names)})" if names else ""
        warn(
            f"A number, text or path among the keywords, defaults, attributes, globals or closure of {where}, or "
            f"code that it may use, has changed since the state was saved{listed}. If it affects the rows, they will "
            "not be those of the first run.",
            RuntimeWarning,
        )


def _check_nodes(step: Step, saved: Iterator[list[int]], later: tuple[Step, ...] = ()) -> None:
    for source in step.inputs:
        _check_nodes(source, saved, (step, *later))
    if not (isinstance(step, StrideShard) and step.to_nodes):
        return
    rank, world_size = next(saved)
    for other in later:
        is_batched_map = isinstance(other, Apply) and not other.operation.is_one_to_one and other.holds_state
        if world_size != step.num_shards and (other.holds_state or other.drops_rows):
            raise ValueError(
                f"This state is from a world size of {world_size}, not {step.num_shards}, and {other.describe()} after "
                f"split_dataset_by_node keeps a position for each rank. Resume with {world_size} ranks; to be free "
                "to change their number, split after that step."
            )
        if rank != step.index and (other.drops_rows or is_batched_map):
            raise ValueError(
                f"This state is from rank {rank}, not {step.index}, and {other.describe()} after "
                "split_dataset_by_node brings each rank to a position of its own. Keep one state for each rank."
            )
