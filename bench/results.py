"""Rows of results: compared, saved and printed."""

import json
import os
import platform
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

FORMAT = 1
PEERS = ("hf", "daft-threads", "daft-processes", "ray-data", "mpire", "joblib", "loop")
Row = dict[str, Any]


def machine() -> dict[str, Any]:
    import psutil

    cpu = platform.processor()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t: ")
    versions = {}
    for package in ("parmap-datasets", "datasets", "ray", "mpire", "joblib", "pyarrow", "torch"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "cpu": cpu,
        "cpus": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "versions": versions,
    }


def by_case(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    cases: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        cases.setdefault((row["suite"], row["case"]), []).append(row)
    return cases


def pooled(earlier: Row | None, row: Row) -> Row:
    """Join two rounds of one measurement. A failure in either one stands."""
    if earlier is None or row.get("error"):
        return row
    if earlier.get("error"):
        return earlier
    if earlier.get("digest") != row.get("digest"):
        return {**row, "seconds": [], "digest": None, "error": "its output differs between rounds"}
    memory = max(earlier.get("memory") or 0, row.get("memory") or 0) or None
    return {**row, "seconds": earlier["seconds"] + row["seconds"], "memory": memory}


def compare(rows: Sequence[Row]) -> None:
    """Give each row its median and spread, and its ratio and equality to the first row of its case."""
    for case in by_case(rows).values():
        timed = [row for row in case if row["seconds"]]
        for row in timed:
            row["median"] = statistics.median(row["seconds"])
            row["spread"] = (max(row["seconds"]) - min(row["seconds"])) / row["median"] if row["seconds"][1:] else None
            row["ratio"] = row["median"] / timed[0]["median"]
        digests = [row["digest"] for row in case if row.get("digest")]
        for row in case:
            row["equal"] = row["digest"] == digests[0] if row.get("digest") and len(digests) > 1 else None


def failures(rows: Iterable[Row]) -> list[str]:
    return [
        f"{row['case']}, {row['system']}: {row.get('error') or 'its output differs from that of the first row'}"
        for row in rows
        if row.get("error") or row.get("equal") is False
    ]


def load(path: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(path.read_text())
    if document.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of results in format {FORMAT}")
    return document


def save(path: Path, document: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    partial.write_text(json.dumps(document, indent=1) + "\n")
    partial.replace(path)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.0f}×"


def _markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> Iterator[str]:
    used = [index for index in range(len(header)) if any(line[index] for line in lines)]
    widths = {index: max(len(line[index]) for line in [header, *lines]) for index in used}
    for line in [header, ["-" * widths.get(index, 0) for index in range(len(header))], *lines]:
        yield "| " + " | ".join(line[index].ljust(widths[index]) for index in used) + " |"


def _cells(row: Row) -> list[str]:
    notes = "; ".join(f"{name}: {value}" for name, value in row.get("notes", {}).items())
    if not row["seconds"]:
        return [row["case"], row["system"], *[""] * 6, "FAILED" if row.get("error") else "", row.get("error", notes)]
    return [
        row["case"],
        row["system"],
        row.get("mode", ""),
        duration(row["median"]),
        "" if row["spread"] is None else f"{row['spread']:.0%}",
        str(len(row["seconds"])),
        f"{row['memory'] / 1e6:,.0f} MB" if row.get("memory") else "",
        times(row["ratio"]),
        {True: "equal", False: "DIFFERS", None: ""}[row["equal"]],
        notes,
    ]


def _headlines(rows: Sequence[Row]) -> Iterator[list[str]]:
    for (_, case), members in by_case(rows).items():
        median = {row["system"]: row["median"] for row in members if row["seconds"] and row["equal"] is not False}
        if ":" not in case and (ours := median.get("parmap")) and (peers := [name for name in PEERS if name in median]):
            best = min(peers, key=median.__getitem__)
            over_hf = times(median["hf"] / ours) if "hf" in median else ""
            of_limit = times(ours / median["limit"]) if "limit" in median else ""
            yield [case, duration(ours), over_hf, best, times(median[best] / ours), of_limit]


def tables(document: dict[str, Any]) -> str:
    """Return the results as Markdown. A ratio is a row's time over that of the first row of its case."""
    host = document["machine"]
    lines = [
        f"{host['cpus']} CPUs ({host['cpu']}), {host['memory_gb']} GB, {host['system']}, Python {host['python']}; "
        + ", ".join(f"{name} {number}" for name, number in host["versions"].items())
    ]
    header = ["case", "system", "mode", "median", "spread", "runs", "memory", "ratio", "output", "notes"]
    for suite, settings in document["settings"].items():
        rows = [row for row in document["rows"] if row["suite"] == suite]
        lines += ["", f"## {suite}: {settings['workers']} workers, size {settings['size']:g}", ""]
        lines += _markdown(header, [_cells(row) for case in by_case(rows).values() for row in case])
        if suite in ("peers", "pipelines") and (headlines := list(_headlines(rows))):
            names = ["workload", "parmap", "faster than HF", "fastest peer", "faster than it", "time over the limit"]
            lines += ["", *_markdown(names, headlines)]
    return "\n".join(lines)
