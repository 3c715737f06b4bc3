"""A real HTTP server on loopback that counts what it serves and misbehaves on request.

    with serve(folder) as server:
        url = server.url("train.jsonl")
        server.drop(times=2, after=1000)
        ...
        assert server.bytes_served < 5000

It runs in a process of its own, so the test's process has no extra thread and may still fork.
"""

import gzip
import hashlib
import io
import json
import os
import re
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit


class Server:
    """The test's handle on the server."""

    def __init__(self, port, control_port, scheme):
        self.port, self._control_port, self._scheme = port, control_port, scheme

    def url(self, name=""):
        return f"{self._scheme}://127.0.0.1:{self.port}/{quote(str(name))}"

    def set(self, **settings):
        """Change how the server answers.

        ignore_range: always send the whole file. etag, length: False leaves that header out.
        chunked: without a length, send chunks, and do not end an answer by closing the connection.
        false_range: send the whole file, but say that it is the range.
        longest_range: send at most so many bytes of a range. authorization: demand this header.
        drop_always: break every answer after so many bytes. together: hold requests until so many have come.
        etag: a text is the ETag of every file. replicas: give each answer another ETag.
        headers: add these to each answer. compress: gzip "whole" files or "all" answers on the way, unasked.
        """
        return self._call(settings)

    def drop(self, times=1, after=0):
        """Break each of the next `times` answers that are longer than `after` bytes at that point."""
        self.set(drops=times, drop_after=after)

    def fail(self, times=1, status=503):
        """Answer the next `times` requests with this status."""
        self.set(failures=times, failure_status=status)

    def reset(self):
        """Forget the requests so far."""
        self.set(log=[], most_at_once=0)

    @property
    def requests(self):
        """One dict for each request: its `name`, `method`, `range`, `headers`, `status` and the `bytes` sent."""
        return self._call({})["log"]

    @property
    def request_count(self):
        return len(self.requests)

    @property
    def bytes_served(self):
        return sum(request["bytes"] for request in self.requests)

    @property
    def most_at_once(self):
        return self._call({})["most_at_once"]

    def _call(self, settings):
        connection = HTTPConnection("127.0.0.1", self._control_port, timeout=60)
        try:
            connection.request("POST", "/", json.dumps(settings))
            return json.load(connection.getresponse())
        finally:
            connection.close()


@contextmanager
def serve(folder, certificate=None, **settings):
    """Serve the files in `folder` as they are at each request, over HTTPS if there is a `certificate` with its key.

    `/moved/NAME` redirects to `/NAME`, and `/moved/?to=URL` to that URL. `/gate/NAME` sets a cookie and redirects to
    itself, until the cookie comes back. `?name=NAME` selects that file, whatever the path.
    """
    command = [sys.executable, "-I", "-S", __file__, str(folder), str(certificate or "")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            server = Server(*map(int, process.stdout.readline().split()), "https" if certificate else "http")
            server.set(**settings)
            yield server
        finally:
            process.kill()


_state = {
    "log": [],
    "ignore_range": False,
    "false_range": False,
    "etag": True,
    "length": True,
    "chunked": False,
    "longest_range": None,
    "authorization": None,
    "replicas": False,
    "headers": {},
    "compress": None,
    "drop_always": None,
    "drops": 0,
    "drop_after": 0,
    "failures": 0,
    "failure_status": 503,
    "together": 0,
    "at_once": 0,
    "most_at_once": 0,
}
_changed = threading.Condition()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_POST(self):
        settings = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert settings.keys() <= _state.keys(), settings
        with _changed:
            _state.update(settings)
            body = json.dumps(_state).encode()
        self._start({}, 200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def do_GET(self):
        name = unquote(urlsplit(self.path).path)[1:]
        entry = {"name": name, "method": self.command, "range": self.headers["Range"], "status": None, "bytes": 0}
        entry["headers"] = {header.lower(): value for header, value in self.headers.items()}
        with _changed:
            _state["log"].append(entry)
            _state["at_once"] += 1
            _state["most_at_once"] = max(_state["most_at_once"], _state["at_once"])
            _changed.notify_all()
            _changed.wait_for(lambda: _state["most_at_once"] >= _state["together"], timeout=20)
        try:
            self._answer(name, entry)
        finally:
            with _changed:
                _state["at_once"] -= 1

    do_HEAD = do_GET

    def _answer(self, name, entry):
        query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        path = os.path.join(sys.argv[1], query.get("name", name.removeprefix("gate/")))
        empty = {"Content-Length": 0}
        if self._use("failures"):
            return self._start(entry, _state["failure_status"], empty)
        if _state["authorization"] not in (None, self.headers["Authorization"]):
            return self._start(entry, 401, empty)
        if name.startswith("moved/"):
            return self._start(entry, 302, {**empty, "Location": query.get("to", self.path.removeprefix("/moved"))})
        if name.startswith("gate/") and "pass=1" not in self.headers.get("Cookie", ""):
            return self._start(entry, 302, {**empty, "Location": self.path, "Set-Cookie": "pass=1; Path=/"})
        if not os.path.isfile(path):
            return self._start(entry, 404, empty)
        with open(path, "rb") as file:
            facts = os.fstat(file.fileno())
            status, start, stop, headers = 200, 0, facts.st_size, {}
            if _state["etag"]:
                identity = f"{facts.st_size} {facts.st_ctime_ns} {facts.st_ino}"
                identity = _state["etag"] if isinstance(_state["etag"], str) else identity
                identity += str(len(_state["log"])) * _state["replicas"]
                headers["ETag"] = f'"{hashlib.sha1(identity.encode()).hexdigest()[:16]}"'
            match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
            if match and not _state["ignore_range"]:
                start = int(match[1]) if match[1] else max(stop - int(match[2]), 0)
                if start >= stop:
                    return self._start(entry, 416, {**headers, **empty, "Content-Range": f"bytes */{stop}"})
                stop = min(int(match[2]) + 1, stop) if match[1] and match[2] else stop
                stop = min(stop, start + (_state["longest_range"] or stop))
                status, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{facts.st_size}"
                if _state["false_range"]:
                    start, stop = 0, facts.st_size
            if _state["compress"] == "all" or (_state["compress"] and status == 200):
                file = io.BytesIO(gzip.compress(file.read(stop)[start:], mtime=0))
                start, stop, headers["Content-Encoding"] = 0, len(file.getvalue()), "gzip"
            in_chunks = _state["chunked"] and not _state["length"]
            ending = {"Transfer-Encoding": "chunked"} if in_chunks else {"Connection": "close"}
            headers.update({"Content-Length": stop - start} if _state["length"] else ending)
            # Before the client hears anything, or this answer could use up a drop that it then sets for the next.
            limit = self._limit(stop - start)
            self._start(entry, status, headers)
            if self.command == "GET":
                file.seek(start)
                self._send(file, stop - start, limit, entry, in_chunks)

    def _limit(self, size):
        return _state["drop_after"] if size > _state["drop_after"] and self._use("drops") else _state["drop_always"]

    def _send(self, file, size, limit, entry, in_chunks):
        breaks = limit is not None and limit < size
        if breaks:
            size, self.close_connection = limit, True
        while data := file.read(min(size - entry["bytes"], 1 << 16)):
            # Counted first, so that a client never holds bytes that the log lacks.
            entry["bytes"] += len(data)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if in_chunks else data)
        if in_chunks and not breaks:
            self.wfile.write(b"0\r\n\r\n")

    def _use(self, fault):
        with _changed:
            due = _state[fault] > 0
            _state[fault] -= due
            return due

    def _start(self, entry, status, headers):
        entry["status"] = status
        self.send_response(status)
        for header, value in {**_state["headers"], **headers}.items():
            self.send_header(header, str(value))
        self.end_headers()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    listener, control = (_Listener(("127.0.0.1", 0), _Handler) for _ in range(2))
    if sys.argv[2]:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(sys.argv[2])
        listener.socket = context.wrap_socket(listener.socket, server_side=True, do_handshake_on_connect=False)
    for each in (listener, control):
        threading.Thread(target=each.serve_forever, daemon=True).start()
    print(listener.server_port, control.server_port, flush=True)
    # Ends with the test's process, even a killed one.
    sys.stdin.read()
