"""As much of the Hub as `push_to_hub` needs, on loopback. Every repository exists and is empty."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow.parquet as pq


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = self.route(self.path.partition("?")[0], body)
        data = json.dumps({} if found is None else found).encode()
        self.send_response(404 if found is None else 200)
        if found is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = answer

    def route(self, path, body):
        hub = self.server
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return {}
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".parquet") else "regular" for name in names}
            return {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}
        if path.endswith("/objects/batch"):
            wanted = json.loads(body)["objects"]
            return {"objects": [{**o, "actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in wanted]}
        if "/commit/" in path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "lfsFile"]
            hub.committed = {file["path"]: pq.read_table(io.BytesIO(hub.blobs[file["oid"]])) for file in files}
            return {"commitUrl": f"{hub.url}/datasets/me/rows/commit/{'b' * 40}", "commitOid": "b" * 40}
        if path.endswith(f"/tree/{'a' * 40}") or "/paths-info/" in path:
            return []
        if "/tree/" in path or "/resolve/" in path:
            return None
        return {"id": "me/rows", "sha": "a" * 40, "url": f"{hub.url}/datasets/me/rows"}

    def log_message(self, *_):
        pass


@contextmanager
def upload_hub():
    """Its `committed` holds the tables of the latest commit, by path."""
    with HTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.blobs, hub.committed = f"http://127.0.0.1:{hub.server_port}", {}, {}
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
