"""A mock Hugging Face hub on loopback, which serves `directory/owner/name` as models."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from click.testing import CliRunner
from huggingface_hub import constants

from lifemem_local.cli.main import lifemem

CHAT, ENCODER = "tiny/chat", "tiny/encoder"
MAIN_COMMIT = "1" * 40


def run_models_command(*arguments):
    return CliRunner().invoke(lifemem, ["models", *map(str, arguments)])


class MockHub(ThreadingHTTPServer):
    def __init__(self, directory, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.directory, self.commits, self.fetched = directory, {MAIN_COMMIT}, []
        self._monkeypatch = monkeypatch
        self.point_client_at(self.server_port)

    def point_client_at(self, port):
        endpoint = f"http://127.0.0.1:{port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        self._monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        self._monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/")
        owner, name, route, revision, *file_parts = [*path.split("/"), "", "", ""]
        commit = MAIN_COMMIT if revision in ("main", "") else revision
        file_name = "/".join(file_parts).rstrip("/")
        body = None
        if commit in self.server.commits:
            body = self._build_body(f"{owner}/{name}", route, commit, file_name)
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.server.fetched.append(file_name)
            self.wfile.write(body or b"")

    do_GET = do_HEAD

    def _build_body(self, name, route, commit, file_name):
        model = self.server.directory / name
        files = {f.relative_to(model).as_posix(): f for f in model.rglob("*") if f.is_file()}
        if route == "resolve":
            return files[file_name].read_bytes() if file_name in files else None
        if route != "tree":
            siblings = [{"rfilename": path} for path in files]
            return json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        entries = [
            {"type": "file", "path": path, "size": file.stat().st_size, "oid": commit}
            for path, file in files.items()
        ]
        return json.dumps(entries).encode()

    def log_message(self, *_):
        pass
