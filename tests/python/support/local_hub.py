"""A hub on loopback with one model, owner/model, for the real client to talk to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants

NAME = "owner/model"


class Hub:
    def __init__(self):
        self.folders, self.refs = {}, {}  # By commit, and the commit of each branch.
        self.downloads = []  # The files that were handed out whole.
        self.after_download = lambda: None

    def commit(self, folder: Path, branch="main") -> str:
        commit = self.refs[branch] = f"{len(self.folders) + 1:040x}"
        self.folders[commit] = folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        _, found, rest = self.path.partition(f"/{NAME}/resolve/")
        revision, _, name = rest.partition("/")
        commit = hub.refs.get(revision, revision)
        if not found or commit not in hub.folders:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound" if found else "RepoNotFound"})
        if not (path := hub.folders[commit] / name).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = path.read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": json.dumps(hashlib.sha256(content).hexdigest())}
        if span := self.headers["Range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self._answer(206, headers, content[first : last + 1])
        if self.command == "GET":
            hub.downloads.append(name)
            hub.after_download()
        return self._answer(200, headers, content)

    do_HEAD = do_GET

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(monkeypatch, cache: Path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub, url = Hub(), f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
