"""The README's chart, drawn from saved results."""

from pathlib import Path
from typing import Any

from bench.results import PEERS, by_case, duration

_LABELS = {
    "hf": "HF datasets",
    "daft-threads": "Daft, threads",
    "daft-processes": "Daft, processes",
    "ray-data": "Ray Data",
    "loop": "plain loop",
}
_COLUMNS = 3


def draw(document: dict[str, Any], path: Path, workloads: list[str]) -> None:
    """Draw a panel of bars for each workload, on linear scales, with every peer that gave the right output."""
    import matplotlib
    from matplotlib.figure import Figure

    cases = {
        case: [
            row for row in rows if row["system"] in ("parmap", *PEERS) and row["seconds"] and row["equal"] is not False
        ]
        for (suite, case), rows in by_case(document["rows"]).items()
        if suite == "peers" and case in (workloads or [case])
    }
    cases = {case: sorted(rows, key=lambda row: -row["median"]) for case, rows in cases.items() if rows}
    if not cases:
        raise ValueError("these results hold no rows of the suite 'peers' to draw")
    columns = min(_COLUMNS, len(cases))
    lines = -(-len(cases) // columns)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "parmap", "font.size": 9}):
        figure = Figure(figsize=(3.4 * columns, 2.0 * lines + 0.4), layout="constrained", facecolor="white")
        for index, (case, rows) in enumerate(cases.items(), start=1):
            axes = figure.add_subplot(lines, columns, index)
            medians = [row["median"] for row in rows]
            colours = ["#d9480f" if row["system"] == "parmap" else "#adb5bd" for row in rows]
            bars = axes.barh([_LABELS.get(row["system"], row["system"]) for row in rows], medians, color=colours)
            axes.bar_label(bars, [duration(median) for median in medians], padding=3)
            axes.set_title(f"{case}, {rows[0]['rows']:,} rows", loc="left", fontweight="bold", fontsize=10)
            axes.set(xlim=(0, max(medians) * 1.35), xticks=[])
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        workers, cpus = document["settings"]["peers"]["workers"], document["machine"]["cpus"]
        figure.supxlabel(f"Median time with {workers} workers on {cpus} CPUs. Shorter is better.", fontsize=9)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
