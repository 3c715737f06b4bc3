"""The `parmap` command."""

import argparse
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from parmap import __version__, config
from parmap.cli import doctor, run

if TYPE_CHECKING:
    from parmap.cache.cleaning import ListedEntry

_SECONDS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_BYTES = {"TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
_STATUS_AFTER_SIGPIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="parmap", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"parmap {__version__}")
    commands = parser.add_subparsers(required=True)

    about = "run a program, with the map and filter of Hugging Face datasets on parmap"
    running = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    run.add_arguments(running)

    check = commands.add_parser("doctor", help="check this machine, and try a tiny map on each backend")
    doctor.add_arguments(check)
    check.set_defaults(run=doctor.run)

    cache = commands.add_parser("cache", help="list or clean the cache").add_subparsers(required=True)
    cache.add_parser("list", help="show each cached result").set_defaults(run=_list)
    clean = cache.add_parser(
        "clean",
        help="remove cached results",
        description="Removes damaged and replaced entries, and those that the options select. An entry stays while a "
        "process uses it, or while another entry that stays was built on it.",
    )
    age = partial(_quantity, units=_SECONDS, example="30d, 12h or 0s")
    size = partial(_quantity, units=_BYTES, example="50GB or 500MB")
    clean.add_argument("--older-than", type=age, metavar="AGE", help="remove what was not used for this long: 30d, 12h")
    clean.add_argument("--max-size", type=size, metavar="SIZE", help="remove the oldest until this much is left: 50GB")
    clean.add_argument(
        "--abandoned-after",
        type=age,
        metavar="AGE",
        help="take processes on other machines for ended if they began no step for this long: your longest job's time",
    )
    clean.add_argument("--dry-run", action="store_true", help="show what would be removed, and remove nothing")
    clean.set_defaults(run=_clean)

    try:
        try:
            arguments = parser.parse_args(argv)
            if "program" not in arguments:
                return int(arguments.run(arguments))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # A reader such as `head` has seen enough. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _STATUS_AFTER_SIGPIPE
    return run.run(arguments, running)  # Out here, since a program's broken pipe is its own affair.


def _quantity(text: str, units: Mapping[str, int], example: str) -> float:
    factors = {unit.lower(): factor for unit, factor in units.items()}
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if match and float(match[1]) == 0:
        return 0
    # "5G" means "5GB", and a bare number means bytes. An age always needs its unit.
    if match and (factor := factors.get(match[2]) or factors.get(match[2] + "b")):
        return float(match[1]) * factor
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number with one of the units {', '.join(units)}: try {example}"
    )


def _rounded(amount: float, units: Mapping[str, int]) -> str:
    unit = next((unit for unit, factor in units.items() if amount >= factor), list(units)[-1])
    return f"{max(amount, 0) / units[unit]:.{0 if units[unit] == 1 else 1}f} {unit}"


def _print_entries(entries: "Sequence[ListedEntry]") -> None:
    rows = [("ENTRY", "SIZE", "LAST USED", "ROWS", "STATE", "STEP")] if entries else []
    for item in entries:
        rows.append(
            (
                item.folder.key[:12],
                _rounded(item.size, _BYTES),
                f"{_rounded(time.time() - item.last_used, _SECONDS)} ago",
                "?" if item.rows is None else f"{item.rows:,}",
                item.state + (", in use" if item.in_use else ""),
                f"{item.about.operation} {item.about.name}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _total(entries: "Sequence[ListedEntry]") -> str:
    size = _rounded(sum(item.size for item in entries), _BYTES)
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} ({size})"


def _processes(homes: Sequence[object]) -> str:
    return f"{len(homes):,} {'process' if len(homes) == 1 else 'processes'}"


def _list(_: argparse.Namespace) -> int:
    from parmap.cache.cleaning import list_entries

    entries = list_entries(config.cache_dir())
    _print_entries(entries)
    print(f"{_total(entries)} in {config.cache_dir()}")
    return 0


def _clean(arguments: argparse.Namespace) -> int:
    from parmap.cache.cleaning import clean, list_entries
    from parmap.cache.keys import listed
    from parmap.files.owners import Owner
    from parmap.files.scratch import unknown_homes

    cache, age, size, idle = config.cache_dir(), arguments.older_than, arguments.max_size, arguments.abandoned_after
    abandoned = [] if idle is None else unknown_homes(cache, idle)
    before = list_entries(cache, abandoned)
    try:
        removed = clean(cache, older_than=age, max_size=size, abandoned=abandoned, dry_run=arguments.dry_run)
    except OSError as error:
        raise SystemExit(f"Cannot clean {cache}: {error}") from None
    _print_entries(removed)
    gone = {item.entry.id for item in removed}
    left = [item for item in before if item.entry.id not in gone]
    left += [replace(item, size=kept) for item in removed if (kept := item.lent_size(but=gone))]
    verb = "Would remove" if arguments.dry_run else "Removed"
    print(f"{verb} {_total(removed)}, which leaves {_total(left)}.")
    if abandoned:
        print(f"{verb} the temporary files of {_processes(abandoned)} on other machines.")
    if busy := [item for item in left if item.in_use]:
        print(f"In use by running processes: {_total(busy)}.")
    if unknown := [home for home in unknown_homes(cache) if home not in abandoned]:
        hosts = sorted({owner.host if (owner := Owner.of(home)) else "an unknown host" for home in unknown})
        print(
            f"Kept what belongs to {_processes(unknown)} on {listed(hosts)}: from here nothing tells whether they "
            "still run. Clean there, or pass --abandoned-after with the longest time that a job can run, such as 7d."
        )
    if age is None and size is None and left:
        print("To remove usable results too, pass --older-than or --max-size.")
    return 0
