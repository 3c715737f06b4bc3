"""The folders whose files are not the user's data: installed packages, the system's files, and caches."""

import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Self

from parmap import config
from parmap.system.places import SYSTEM_FOLDERS

_SITE_FOLDERS = ("site-packages", "dist-packages", "__pycache__")
_IN_PREFIX = ("bin", "lib", "lib64", "include", "share", "etc", "ssl", "DLLs", "Library", "Scripts")
_IN_CACHE = ("entries", "locks", "steps", "tmp", "digests")
_IN_HF_HOME = ("hub", "datasets", "modules", "xet", "assets", "token", "stored_tokens")
_HF_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE")
# Credentials, which are renewed without changing a row, and compiled kernels.
_IN_HOME = (".aws", ".azure", ".config/gcloud", ".docker", ".kube", ".netrc", ".ssh", ".nv", ".triton")


def as_folder(path: str) -> str:
    """Return a form of an absolute path with which those of the files inside begin."""
    return os.path.normcase(path).rstrip(os.sep) + os.sep


@dataclass(frozen=True)
class Places:
    ignored: tuple[str, ...]
    landmarks: tuple[str, ...]
    """A folder that holds one of these holds much that has nothing to do with a job."""

    @classmethod
    def here(cls, working_folder: str) -> Self:
        home, cache = os.path.expanduser("~"), str(config.cache_dir())
        hf_home = os.environ.get("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        folders = [
            *SYSTEM_FOLDERS,
            os.path.dirname(os.__file__),
            os.path.dirname(os.path.dirname(__file__)),
            *(os.path.join(prefix, name) for prefix in {sys.prefix, sys.base_prefix} for name in _IN_PREFIX),
            *(os.path.join(cache, name) for name in _IN_CACHE),
            *(os.path.join(hf_home, name) for name in _IN_HF_HOME),
            *filter(None, map(os.environ.get, _HF_VARIABLES)),
            *(os.path.join(home, name) for name in _IN_HOME),
        ]
        forms = {as_folder(os.path.abspath(os.path.expanduser(folder))) for folder in folders}
        # A project may lie anywhere, and a cache may have been pointed at it.
        ignored = tuple(form for form in forms if not as_folder(working_folder).startswith(form))
        landmarks = working_folder, home, cache, tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
        return cls(ignored, tuple(map(as_folder, landmarks)))

    def ignores(self, path: str) -> bool:
        """Takes an absolute path."""
        form = as_folder(path)
        if form.startswith(self.ignored):
            # In the Hub's cache only this file tells that a model's name now stands for other weights.
            return f"{os.sep}refs{os.sep}" not in form or "--" not in form
        return ("-packages" in form or "__pycache__" in form) and not set(form.split(os.sep)).isdisjoint(_SITE_FOLDERS)

    def is_too_broad(self, folder: str) -> bool:
        form = as_folder(folder)
        return any(landmark.startswith(form) for landmark in self.landmarks)
