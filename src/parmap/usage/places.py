"""The folders whose files are not the user's data: installed packages, the system's files, and caches."""

import functools
import os
import re
import sys
import tempfile

from parmap import config
from parmap.system.paths import SYSTEM_FOLDERS

_SITE_FOLDERS = frozenset({"site-packages", "dist-packages", "__pycache__"})
_IN_PREFIX = ("bin", "lib", "lib64", "include", "share", "etc", "ssl", "DLLs", "Library", "Scripts")
_IN_CACHE = ("entries", "locks", "steps", "tmp", "digests", "loads", "rows", "hub")
_IN_HF_HOME = ("hub", "datasets", "modules", "xet", "assets", "token", "stored_tokens")
# These often name a scratch folder that holds the user's files too. HF's own are known by their names.
_HF_VARIABLES = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TRANSFORMERS_CACHE")
_OF_HF = re.compile(r"(\.locks|(models|datasets|spaces)--|\w+_modules)|.*\d+\.\d+\.\d+[/\\][0-9a-f]{16}")
# Credentials, which are renewed without changing a row, and compiled kernels.
_IN_HOME = (".aws", ".azure", ".config/gcloud", ".docker", ".kube", ".netrc", ".ssh", ".nv", ".triton")


class Places:
    """Tells of paths, which may be relative to a working folder."""

    def __init__(self, working_folder: str) -> None:
        self._working_folder = working_folder
        self._ignores_folder = functools.lru_cache(1024)(self._ignores)

    def ignores(self, path: str) -> bool:
        folder, name = os.path.split(path)
        return self._ignores_folder(folder) if name not in self._ignored_names else self._ignores(path)

    def is_too_broad(self, folder: str) -> bool:
        """Tell whether a folder is sure to hold much that has nothing to do with a job."""
        temporary = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
        landmarks, form = ("", os.path.expanduser("~"), str(config.cache_dir()), temporary), self._form(folder)
        return any(landmark.startswith(form) for landmark in (*map(self._form, landmarks), *self._hf_caches))

    def _ignores(self, path: str) -> bool:
        form = self._form(path)
        is_hfs = any(form.startswith(cache) and _OF_HF.match(form, len(cache)) for cache in self._hf_caches)
        if is_hfs or form.startswith(self._ignored):
            # In the Hub's cache only such a file tells that a model's name now stands for other weights.
            return f"{os.sep}refs{os.sep}" not in form or "--" not in form
        return not _SITE_FOLDERS.isdisjoint(form.split(os.sep))

    @functools.cached_property
    def _hf_caches(self) -> list[str]:
        return [self._form(os.path.expanduser(folder)) for folder in map(os.environ.get, _HF_VARIABLES) if folder]

    @functools.cached_property
    def _ignored_names(self) -> set[str]:
        return {*_SITE_FOLDERS, *(os.path.basename(form[:-1]) for form in self._ignored)}

    @functools.cached_property
    def _ignored(self) -> tuple[str, ...]:
        hf_home = os.environ.get("HF_HOME") or os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface")
        parents = {sys.prefix: _IN_PREFIX, sys.base_prefix: _IN_PREFIX, str(config.cache_dir()): _IN_CACHE}
        folders = [
            *SYSTEM_FOLDERS,
            os.path.dirname(os.__file__),
            os.path.dirname(os.path.dirname(__file__)),
            *(os.path.join(parent, name) for parent, names in parents.items() for name in names),
            *(os.path.join(hf_home, name) for name in _IN_HF_HOME),
            *(os.path.join("~", name) for name in _IN_HOME),
        ]
        # A project may lie anywhere, and a cache may have been pointed at it.
        project, forms = self._form(""), (self._form(os.path.expanduser(folder)) for folder in folders)
        return tuple(form for form in forms if not project.startswith(form))

    def _form(self, path: str) -> str:
        """Return a form of a path with which those of the files inside begin."""
        return os.path.normcase(os.path.normpath(os.path.join(self._working_folder, path))).rstrip(os.sep) + os.sep
