"""The command line of the benchmark."""

import argparse
import json
import resource
import subprocess
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from pathlib import Path
from typing import Any

import platformdirs

from bench import chart, results
from bench.pipelines.jobs import PIPELINES
from bench.settings import Settings
from bench.suites import SUITES
from bench.supervisor import run_trial
from bench.systems import SYSTEMS
from bench.user_pools import POOLS
from bench.workloads import WORKLOADS

_COMMANDS = {
    "all": "every suite above",
    "faults": "the fault campaign; it has flags of its own",
    "show": "print the tables of the results in --output",
    "chart": "draw the results in --output into --svg",
    "install-daft": "put the newest Daft, with the older pyarrow that it needs, into --folder",
}


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"unknown: {', '.join(unknown)}. Choose from: {', '.join(known)}")
        return text.split(",")

    return parse


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def _parser() -> argparse.ArgumentParser:
    from parmap.execution import backend_names

    about = {name: str(suite.__doc__).partition("\n")[0] for name, suite in SUITES.items()} | _COMMANDS
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Times parmap and its peers, each in a fresh process, and checks that their outputs are equal.",
        epilog="commands:\n" + "\n".join(f"  {name:<14}{text}" for name, text in about.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, workloads = parser.add_argument, [*WORKLOADS, *PIPELINES]
    systems = [*SYSTEMS, "hf-engine", "parmap-10x", "parmap-plain"]
    add("command", nargs="?", default="peers", choices=list(about), metavar="COMMAND", help="default: peers")
    add("--workloads", type=_names(workloads), default=[], help="some of: " + ", ".join(workloads))
    add("--systems", type=_names(systems), default=[], help="some of: " + ", ".join(systems))
    add("--backends", type=_names(["auto", *backend_names(), *POOLS]), default=[], help="backends and pools of parmap")
    add("--workers", type=_positive(int), default=2, help="for every system (default: 2)")
    add("--size", type=_positive(float), default=1.0, help="a factor on the number of rows (default: 1)")
    add("--repeats", type=_positive(int), default=5, help="timed runs of each measurement (default: 5)")
    add("--rounds", type=_positive(int), default=1, help="passes over each suite, whose times are pooled (default: 1)")
    add("--budget", type=float, default=3.0, help="seconds after which it makes do with fewer runs (default: 3)")
    add("--timeout", type=_positive(float), default=900.0, help="seconds allowed for one process (default: 900)")
    add("--folder", type=Path, default=platformdirs.user_cache_path("parmap-bench"), help="where the data is kept")
    add("--prepare", action="store_true", help="only make the data")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--output", type=Path, help="save results here as they come; rows of other cases and systems stay")
    add("--svg", type=Path, default=Path("docs/benchmark.svg"), help="for chart (default: docs/benchmark.svg)")
    return parser


def _run(suites: list[str], settings: Settings, output: Path | None) -> dict[str, Any]:
    """Run the suites, and return the results of this run alone."""
    ours: dict[str, Any] = {"format": results.FORMAT, "machine": results.machine(), "settings": {}, "rows": []}
    saved = results.load(output) if output and output.exists() else {"settings": {}, "rows": []}
    # Times at another size or number of workers must not meet in one table.
    scale = {"workers": settings.workers, "size": settings.size}
    stale = [suite for suite in suites if saved["settings"].get(suite) != scale]
    kept = {(row["suite"], row["case"], row["system"]): row for row in saved["rows"] if row["suite"] not in stale}
    fresh: dict[tuple[str, str, str], results.Row] = {}
    for suite in suites:
        ours["settings"][suite] = scale
        for trial in list(SUITES[suite].trials(settings)) * settings.rounds:
            if kept.get((suite, trial.case, trial.system), {}).get("error"):
                del kept[suite, trial.case, trial.system]
            for row in run_trial(trial, settings):
                key = suite, row["case"], row["system"]
                fresh[key] = results.pooled(fresh.get(key), {"suite": suite, **row})
                outcome = row.get("log") or row.get("error") or ", ".join(map(results.duration, row["seconds"][:5]))
                print(f"{suite}: {row['case']}, {row['system']}: {outcome}", file=sys.stderr, flush=True)
                if output:
                    results.compare(rows := list((kept | fresh).values()))
                    results.save(output, {**ours, "settings": saved["settings"] | ours["settings"], "rows": rows})
    ours["rows"] = list(fresh.values())
    results.compare(ours["rows"])
    return ours


def main(argv: list[str]) -> int:
    if argv[:1] == ["faults"]:
        return int(import_module("bench.faults").main(argv[1:]) or 0)
    parser = _parser()
    args = parser.parse_args(argv)
    folder = args.folder.absolute()
    if args.command == "install-daft":
        return subprocess.call(
            [sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder / "daft", "daft"]
        )
    if args.command in ("show", "chart"):
        if args.output is None or not args.output.exists():
            parser.error(f"{args.command} needs --output, the file in which a run saved its results")
        document = results.load(args.output)
        if args.command == "chart":
            chart.draw(document, args.svg, args.workloads)
            return 0
    else:
        flags = ("workers", "size", "repeats", "rounds", "budget", "timeout", "workloads", "systems", "backends")
        settings = Settings(folder, **{flag: getattr(args, flag) for flag in flags})
        suites = list(SUITES) if args.command == "all" else [args.command]
        if args.prepare:
            trials = [trial for suite in suites for trial in SUITES[suite].trials(settings)]
            print(f"the data of {len(trials)} trials is in {folder}")
            return 0
        # The async workload holds a thousand sockets in each worker, and their other ends here.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
        document = _run(suites, settings, args.output)
    print(json.dumps(document, indent=1) if args.json else results.tables(document))
    for failure in (failures := results.failures(document["rows"])):
        print(f"FAILED {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
