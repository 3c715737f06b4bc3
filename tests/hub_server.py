"""A stand-in for the Hugging Face Hub on loopback, which counts calls of its API and the bytes of files.

    with serve_hub(folder) as hub:
        hub.commit("org/name", {"data/train.parquet": data})
        ...
        assert hub.api_calls < 5

As on the Hub, `/resolve/` redirects a large file to another server. It runs in a process of its own, so the test's
process has no extra thread and may still fork.
"""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 100
"""The Hub lists 1,000 files at a time."""


class Hub:
    """The test's handle on the server."""

    def __init__(self, folder, port):
        self._folder, self._port = Path(folder), port
        self.endpoint = f"http://127.0.0.1:{port}"

    def commit(self, repository, files, branch="main"):
        """Add or replace files, given as bytes or text by path, and return the commit's id."""
        files = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        root = self._folder / repository
        head = root / quote(branch, safe="")
        parent = head.read_text() if head.exists() else ""
        commit = hashlib.sha1(repr((parent, branch, [(p, _digest(d)) for p, d in files.items()])).encode()).hexdigest()
        if parent:
            shutil.copytree(root / parent, root / commit)
        for path, data in files.items():
            (root / commit / path).parent.mkdir(parents=True, exist_ok=True)
            (root / commit / path).write_bytes(data)
        head.write_text(commit)
        return commit

    def set(self, **settings):
        """private: the token that each of some repositories demands. limited: refuse so many requests, by kind."""
        connection = HTTPConnection("127.0.0.1", self._port, timeout=60)
        try:
            connection.request("POST", "/control", json.dumps(settings))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    def reset(self):
        self.set(log=[])

    @property
    def requests(self):
        """One dict for each: its `kind` ("api", "resolve" or "storage"), `path`, `authorization` and `bytes`."""
        return self.set()["log"]

    @property
    def api_calls(self):
        return sum(request["kind"] == "api" for request in self.requests)

    @property
    def bytes_served(self):
        return sum(request["bytes"] for request in self.requests)


@contextmanager
def serve_hub(folder):
    command = [sys.executable, "-I", "-S", __file__, str(folder)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Hub(folder, int(process.stdout.readline()))
        finally:
            process.kill()


@contextmanager
def as_the_hub(hub, home):
    """Point HF's libraries at the stand-in, and at nothing else, in this process and in those that it starts."""
    import datasets
    import pytest
    from huggingface_hub import HfFileSystem, constants, file_download, hf_api, utils

    settings = {
        constants: {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_TOKEN_PATH": f"{home}/token",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        },
        hf_api.api: {"endpoint": hub.endpoint},
        datasets.config: {
            "HF_ENDPOINT": hub.endpoint,
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            # HF would ask a host whose name it makes from the endpoint's.
            "USE_PARQUET_EXPORT": False,
            "HF_DATASETS_CACHE": Path(home, "datasets"),
            "DOWNLOADED_DATASETS_PATH": Path(home, "downloads"),
            "EXTRACTED_DATASETS_PATH": Path(home, "extracted"),
        },
    }
    variables = {"HF_ENDPOINT": hub.endpoint, "HF_HOME": home, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_login"}
    with pytest.MonkeyPatch.context() as patch:
        for holder, values in settings.items():
            for name, value in values.items():
                patch.setattr(holder, name, value)
        # Older versions hold copies of the endpoint, and sessions that remember being offline.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        patch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        files = hub.endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}"
        patch.setattr(datasets.config, "HUB_DATASETS_URL", files, raising=False)
        getattr(utils, "reset_sessions", lambda: None)()
        for name, value in variables.items():
            patch.setenv(name, str(value))
        try:
            yield
        finally:
            HfFileSystem.clear_instance_cache()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


@cache
def _blob_id(path):
    return _digest(path.read_bytes())


_state = {"log": [], "private": {}, "limited": {}}
_lock = threading.Lock()
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:datasets|storage)/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        if url.path == "/control":
            with _lock:
                _state.update(json.loads(body))
                return self._json(_state)
        kind = {"api": "api", "storage": "storage"}.get(url.path.split("/")[1], "resolve")
        entry = {"kind": kind, "path": self.path, "authorization": self.headers["Authorization"], "bytes": 0}
        with _lock:
            _state["log"].append(entry)
            if _state["limited"].get(kind):
                _state["limited"][kind] -= 1
                return self._send(429, {"RateLimit": f'"{kind}";r=0;t=77'})
        if not (match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return self._send(404, {})
        repository, action, revision, path = (unquote(part or "") for part in match.groups())
        root, token = Path(sys.argv[1], repository), _state["private"].get(repository)
        if not root.is_dir() or (token and kind != "storage" and entry["authorization"] != f"Bearer {token}"):
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if not (head := root / quote(revision or "main", safe="")).exists():
            return self._send(404, {"X-Error-Code": "RevisionNotFound"})
        commit = head.read_text() if head.is_file() else revision
        root /= commit
        if action in ("", "revision"):
            return self._json({"id": repository, "sha": commit})
        if action == "paths-info":
            paths = [root / name for name in parse_qs(body.decode())["paths"]]
            return self._json([self._described(found, root) for found in paths if found.exists()])
        if action == "tree" and (root / path).is_dir():
            return self._tree(root, path, url)
        if action == "tree" or not (root / path).is_file():
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        size, tag = (root / path).stat().st_size, f'"{_blob_id(root / path)}"'
        if kind == "storage":
            return self._file(root / path, size, {"ETag": tag}, entry)
        if path.endswith((".md", ".yaml")):
            return self._file(root / path, size, {"ETag": tag, "X-Repo-Commit": commit}, {})
        target = f"http://127.0.0.1:{storage.server_port}/storage/{repository}/resolve/{commit}/{quote(path)}"
        self._send(302, {"Location": target, "X-Repo-Commit": commit, "X-Linked-ETag": tag, "X-Linked-Size": size})

    do_HEAD = do_POST = do_GET

    def _described(self, path, root):
        name = path.relative_to(root).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0" * 40}
        return {"type": "file", "path": name, "size": path.stat().st_size, "oid": _blob_id(path)}

    def _tree(self, root, path, url):
        query = {key: values[0].lower() for key, values in parse_qs(url.query).items()}
        recursive, start = query.get("recursive") == "true", int(query.get("cursor", 0))
        found = sorted((root / path).glob("**/*" if recursive else "*"))
        following = f"http://{self.headers['Host']}{url.path}?recursive={recursive}&cursor={start + PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if len(found) > start + PAGE else {}
        self._json([self._described(each, root) for each in found[start : start + PAGE]], link)

    def _file(self, path, size, headers, entry):
        start, stop, status = 0, size, 200
        if match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop, status = int(match[1]), min(int(match[2] or size) + 1, size), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(stop - start)
        entry["bytes"] = len(data) * (self.command == "GET")
        self._send(status, headers, data)

    def _json(self, value, headers=()):
        self._send(200, {"Content-Type": "application/json", **dict(headers)}, json.dumps(value).encode())

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    front, storage = (_Listener(("127.0.0.1", 0), _Handler) for _ in range(2))
    for each in (front, storage):
        threading.Thread(target=each.serve_forever, daemon=True).start()
    print(front.server_port, flush=True)
    # Ends with the test's process, even a killed one.
    sys.stdin.read()
