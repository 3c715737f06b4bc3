"""Finds the files and folders that the strings and paths in a walk name, since compiled code opens them unseen.

Most strings are no paths, and some name where the script puts its results. Counting those would make each run a miss.
"""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

from parmap.introspect import Findings
from parmap.introspect.bytecode import Instruction, blocks, instructions, uses_of
from parmap.introspect.findings import Trail
from parmap.system.paths import is_worth_a_look
from parmap.usage.places import Places
from parmap.usage.recorder import working_folder

_MOST_STRINGS = 10_000
_MOST_JOINS, _MOST_ENDS = 10_000, 1_000
_MOST_FOLDERS = 100
_LONGEST = 1024
_RESULTS = "out|outputs?|outdir|outfile|save|logs?|logdir|logging|cache|results?|dest|dst|runs|exports?|wandb"
_RESULT_LABEL = re.compile(rf"(^|[^a-z])({_RESULTS})($|[^a-z])", re.IGNORECASE)
_RESULT_FOLDER = re.compile(rf"{_RESULTS}|te?mp", re.IGNORECASE)
_WORD = re.compile(r"[^./\\]*")
# With these, code can get at an attribute that it does not name.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "asdict", "model_dump"})
# What takes a string as a key, or compares it.
_AS_KEY = ("BINARY_SUBSCR", "STORE_SUBSCR", "BUILD_MAP", "MAP_ADD", "COMPARE_OP", "CONTAINS_OP", "BUILD_CONST_KEY_MAP")
_TAKES_WORDS = [("LOAD_ATTR", name) for name in ("get", "pop", "startswith", "endswith", "replace", "split", "count")]
# A pattern, a template or the start of an f-string, after the folder in which it names files.
_PARTIAL = re.compile(r"([^*{%]+)[/\\][^/\\]*?([*{%].*|[-_=]$)")
# What may come between a folder and the name that is joined to it, as in `Path(config["root"]) / "words.txt"`.
_PASSING = (("FORMAT_SIMPLE", None), ("BINARY_SUBSCR", None), ("BINARY_OP", "/"), ("CALL", 1))
# Other formats, such as ONNX, may keep their data in the files beside them.
_SELF_CONTAINED = re.compile(r".*\.(txt|jsonl?|[ct]sv|ya?ml|toml|parquet|pkl|np[yz]|safetensors|gz)")
_WRITING_NAME = re.compile(
    r"write|save|dump$|commit|export|flush|tofile|^(to|sink)_(csv|parquet|json|feather|sql|hdf)|^(system|Popen|subprocess)$"
)
_WRITING_MODES = frozenset({"w", "wb", "wt", "a", "ab", "at"})
_READING_NAME = re.compile(
    r"read_\w+|load(_\w+|txt)?|imread|from_(pretrained|file)|run_path|sqlite3"
    r"|listdir|scandir|iterdir|[ir]?glob|walk|exists|is_?(file|dir)|getsize|getmtime|stat"
)
_WRITING_SQL = re.compile(r"\s*(insert|update|replace|delete|create)\s", re.IGNORECASE)


def may_read(findings: Findings, columns: Collection[str] = ()) -> bool:
    """Tell from the walk alone whether the user's code may read a file."""
    steps = [step for code in findings.code for block in blocks(code) for step in instructions(block)]
    arguments = [step.argument for step in steps if isinstance(step.argument, str)]
    if arguments.count("open") > sum(mode in _WRITING_MODES for mode in arguments):
        return True
    places = Places(working_folder())
    return any(map(_READING_NAME.fullmatch, findings.names)) or bool(named_paths(findings, columns, places))


def may_write(findings: Findings) -> bool:
    """Tell whether the user's code says anything of writing."""
    strings = (text for code in findings.code for text in uses_of(code).strings)
    return any(map(_WRITING_NAME.search, findings.names)) or any(map(_WRITING_SQL.match, strings))


def database_path(name: str) -> str:
    """Take the path out of SQLite's `file:words.db?mode=ro`."""
    if not name.startswith("file:"):
        return name
    path = unquote(name.removeprefix("file:").removeprefix("//").partition("?")[0])
    return path[1:] if os.path.splitdrive(path[1:])[0] else path


def named_paths(findings: Findings, columns: Collection[str], places: Places) -> list[str]:
    """Return each file and folder that one string names, or that several name when they are joined."""
    is_for_results: dict[str, bool] = {}
    known_as: dict[str, set[str]] = {}
    scripts = []
    for text, label in islice(_labelled(findings), _MOST_STRINGS):
        if label == "__file__":
            scripts += [folder := os.path.dirname(text), os.path.dirname(folder)]
        elif text.strip("./\\") and len(text) < _LONGEST and text not in columns and text.isprintable():
            partial = _PARTIAL.fullmatch(text) if findings.packages and not _exists(text) else None
            path = os.path.expanduser(partial[1] if partial else database_path(text))
            is_for_results[path] = is_for_results.get(path, False) or bool(_RESULT_LABEL.search(label))
            known_as.setdefault(path, set()).add("" if partial else label or text)
    homes = [os.path.expanduser("~")] if "home" in findings.names else []
    code = [os.path.abspath(code.co_filename) for code in findings.code if os.path.isabs(code.co_filename)]
    found: dict[str, None] = {}
    folders = dict.fromkeys(filter(None, [*scripts, *homes]))

    followers = functools.cache(lambda: _followers(findings))

    def consider(path: str, text: str) -> None:
        if not _exists(path) or places.ignores(absolute := os.path.abspath(path)):
            return
        if not os.path.isdir(path):
            found.update({} if path.endswith(".log") else {path: None})
        elif len(folders) < _MOST_FOLDERS:
            folders[path := path.rstrip("/\\")] = None
            is_project = places.is_too_broad(absolute) or any(file.startswith(absolute + os.sep) for file in code)
            if joined := _only_joined(path, known_as.get(text, ()), followers()):
                for end in joined:
                    consider(os.path.join(path, end), end)
            elif not (is_project or is_for_results.get(text) or _RESULT_FOLDER.fullmatch(os.path.basename(absolute))):
                found[path] = None

    for text in is_for_results:
        consider(text, text)
    ends = [text for text in is_for_results if ".." not in text][:_MOST_ENDS]
    for folder, text in islice(((folder, text) for folder in _growing(folders) for text in ends), _MOST_JOINS):
        consider(os.path.join(folder, text.lstrip("/\\")), text)
    return list(found)


def _exists(text: str) -> bool:
    return is_worth_a_look(text) and os.path.exists(text)


def _only_joined(folder: str, names: Iterable[str], followers: dict[str, set[str]]) -> list[str]:
    """If the code uses a folder only to name things in it, as in `DATA / "words.txt"`, return those.

    The rest of the folder then has no bearing on a row, and often holds the script's sources and results.
    """
    ends = sorted({end.strip("/\\") for name in names for end in followers.get(name, [""])})
    paths = (os.path.join(folder, end) for end in ends)
    is_inside = all(end.strip(".") and ".." not in end for end in ends)
    is_known = all(os.path.isdir(it) or (_SELF_CONTAINED.fullmatch(it) and os.path.exists(it)) for it in paths)
    return ends if is_inside and is_known else []


def _followers(findings: Findings) -> dict[str, set[str]]:
    """For each name and string that the code loads, return the constants joined to it, and "" for any other use."""
    followers: dict[str, set[str]] = {}
    for block in (block for code in findings.code for block in blocks(code)):
        steps = [*instructions(block), *[Instruction("")] * 2]
        joins_by_call = not {"join", "Path"}.isdisjoint(block.co_names)
        for at, step in enumerate(steps):
            if step.name.startswith("LOAD_") and isinstance(step.argument, str):
                later = at + 1
                while steps[later][:2] in _PASSING:
                    later += 1
                text, taker = steps[later].argument if steps[later].name == "LOAD_CONST" else None, steps[later + 1]
                is_argument = joins_by_call and later == at + 1 and taker.name != "KW_NAMES"
                is_argument = is_argument and not isinstance(taker.argument, tuple)
                is_joined = isinstance(text, str) and (is_argument or taker.name == "BINARY_OP" or text[:1] == "/")
                followers.setdefault(step.argument, set()).add(str(text) if is_joined else "")
    return followers


def _growing(items: dict[str, None]) -> Iterator[str]:
    done = 0
    while done < len(items):
        yield list(items)[done]
        done += 1


def _labelled(findings: Findings) -> Iterator[tuple[str, str]]:
    """Yield each string that the code can get at, with the name that it goes by."""
    for code in findings.code:
        yield from ((text, "") for block in blocks(code) for text in _constants(instructions(block, whole_stack=True)))
    mentioned = findings.names.union(*((*uses_of(code).strings, *code.co_varnames) for code in findings.code))
    reflects = not _REFLECTION.isdisjoint(findings.names)
    containers = []
    for value, trail in findings.texts:
        template, label = _label(trail)
        is_unused = template in (".{}", "[{!r}]") and label not in mentioned
        # A script's arguments hold many paths, of which the function wants one or none.
        if is_unused and (_RESULT_LABEL.search(label) or (template == ".{}" and not reflects)):
            continue
        if isinstance(value, str | os.PathLike):
            yield os.fspath(value), label
        else:
            containers.append((value, label))
    for container, label in containers:
        for text, key in islice(_strings_in(container, label), 10 * _MOST_STRINGS):
            # Among the words of a vocabulary, some folder's name is sure to come up.
            is_path = key != label or not _WORD.fullmatch(text)
            if is_path and (key in mentioned or not _RESULT_LABEL.search(key)):
                yield text, key


def _label(trail: Trail) -> tuple[str, str]:
    """Return the last step that has a name."""
    while trail is not None:
        trail, template, key = trail
        if template and isinstance(key, str):
            return template, key
    return "", ""


def _strings_in(value: Any, label: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in islice(value.items(), _MOST_STRINGS):
            yield from _strings_in(item, key if isinstance(key, str) and len(value) < 1000 else label)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in islice(value, _MOST_STRINGS):
            yield from _strings_in(item, label)
    else:
        yield value if isinstance(value, str) else "", label


def _constants(steps: tuple[Instruction, ...]) -> Iterator[str]:
    """Yield the strings in some code, but for the single words that serve as keys, such as in `row["data"]`."""
    for at, step in enumerate(steps):
        if step.name == "LOAD_CONST" and isinstance(step.argument, str | tuple | frozenset):
            depth, taker = 1, step
            for taker in islice(steps, at + 1, None):
                if (depth := depth + taker.effect) <= 1:
                    break
            is_key = taker.name in _AS_KEY or steps[at - 1][:2] in _TAKES_WORDS
            is_key |= taker.name == "CALL_KW" and not isinstance(step.argument, str)
            for text, _ in _strings_in(step.argument, ""):
                if not (is_key and _WORD.fullmatch(text)):
                    yield text
