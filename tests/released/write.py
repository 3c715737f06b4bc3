"""Writes the fixtures of a release: `PYTHONPATH=RELEASE/src python -m tests.released.write FOLDER`."""

import contextlib
import json
import os
import pickle
import shutil
import sys
import tempfile
from itertools import islice
from pathlib import Path

from tests.released import recipes

POSITION = 4


def state_of(build):
    stream = build()
    rows = iter(stream)
    list(islice(rows, POSITION))
    return {"state": stream.state_dict(), "rest": recipes.shown(rows)}


def write(folder):
    os.environ["PARMAP_CACHE_DIR"] = "cache"
    values = {name: build() for name, build in recipes.PICKLED.items()}
    pickles = {name: pickle.dumps(value) for name, value in values.items()}
    documents = {
        "signatures": recipes.signatures(),
        "states": {name: state_of(build) for name, build in recipes.STREAMS.items()},
        "pickled": {name: recipes.shown(value) for name, value in values.items()},
        "cached": {name: recipes.shown(build()) for name, build in recipes.CACHED.items()},
    }
    recipes.FAILS_AT.write_text("7")
    with contextlib.suppress(RuntimeError):
        recipes.unfinished()
    shutil.copytree("cache/entries", folder / "cache" / "entries", ignore=shutil.ignore_patterns("stamp.json"))
    (folder / "pickles.pickle").write_bytes(pickle.dumps(pickles))
    for name, document in documents.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        write(target)
