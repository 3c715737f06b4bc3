"""The README's chart, drawn from saved results."""

from pathlib import Path
from typing import Any

from bench.results import PEERS, by_case, duration

_LABELS = {
    "hf": "HF datasets",
    "hf-engine": "HF, same engine",
    "daft-threads": "Daft, threads",
    "daft-processes": "Daft, processes",
    "ray-data": "Ray Data",
    "loop": "plain loop",
}
_SUITES = ("peers", "pipelines")
_COLUMNS = 4


def draw(document: dict[str, Any], path: Path, workloads: list[str]) -> None:
    """Draw a panel of bars for each workload, on linear scales, with every peer that gave the right output."""
    import matplotlib
    from matplotlib.figure import Figure

    cases = {
        case: [
            row
            for row in rows
            if row["system"] in ("parmap", "hf-engine", *PEERS) and row["seconds"] and row["equal"] is not False
        ]
        for (suite, case), rows in by_case(document["rows"]).items()
        if suite in _SUITES and ":" not in case and case in (workloads or [case])
    }
    cases = {case: sorted(rows, key=lambda row: -row["median"]) for case, rows in cases.items() if rows}
    if not cases:
        raise ValueError("these results hold no rows of the suites 'peers' or 'pipelines' to draw")
    columns = min(_COLUMNS, len(cases))
    lines = -(-len(cases) // columns)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "parmap", "font.size": 9}):
        figure = Figure(figsize=(2.9 * columns, 1.7 * lines + 0.4), layout="constrained", facecolor="white")
        for index, (case, rows) in enumerate(cases.items(), start=1):
            axes = figure.add_subplot(lines, columns, index)
            medians = [row["median"] for row in rows]
            colours = ["#d9480f" if row["system"] == "parmap" else "#adb5bd" for row in rows]
            bars = axes.barh([_LABELS.get(row["system"], row["system"]) for row in rows], medians, color=colours)
            axes.bar_label(bars, [duration(median) for median in medians], padding=3)
            title = f"{case}, {rows[0]['rows']:,} rows" if rows[0].get("rows") else case
            axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
            axes.set(xlim=(0, max(medians) * 1.35), xticks=[])
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        settings = next(document["settings"][suite] for suite in _SUITES if suite in document["settings"])
        workers, cpus = settings["workers"], document["machine"]["cpus"]
        figure.supxlabel(f"Median time with {workers} workers on {cpus} CPUs. Shorter is better.", fontsize=9)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
