"""A hub on loopback, with as much of the protocol as loading uses."""

import contextlib
import hashlib
import http.server
import json
import re
import sys
import threading
import urllib.parse

import huggingface_hub
import transformers
from huggingface_hub import constants

_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(/.+)?)?")
_RANGE = re.compile(r"bytes=(\d+)-(\d+)")


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # By repository, and then by branch or commit: (commit, files).
        self.tokens = {}  # Of private repositories.
        self.requests = []
        self.downloads = []  # Names of files.
        self.range_bytes = 0  # Served to requests for parts of files.
        self.serves_ranges = True
        self.after_download = lambda name: None

    def push(self, repository, folder, branch="main"):
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = _hash(repository.encode() + b"".join(files.values()))
        revisions = self.revisions.setdefault(repository, {})
        revisions[branch] = revisions[commit] = commit, files
        return commit


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        path = urllib.parse.urlsplit(self.path).path
        self.server.requests.append(path)
        if file := _FILE.fullmatch(path):
            repository, revision, name = file.groups()
        elif api := _API.fullmatch(path):
            repository, kind, revision, _ = api.groups()
        else:
            return self.reply(404)
        token = self.server.tokens.get(repository)
        is_hidden = token and self.headers.get("Authorization") != f"Bearer {token}"
        if repository not in self.server.revisions or is_hidden:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        found = self.server.revisions[repository].get(urllib.parse.unquote(revision or "main"))
        if found is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = found
        if not file:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in files.items()
            ]
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, body=json.dumps(tree if kind == "tree" else info).encode())
        if (name := urllib.parse.unquote(name)) not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_hash(files[name])}"'}
        if self.server.serves_ranges and (asked := _RANGE.fullmatch(self.headers.get("Range", ""))):
            part = files[name][int(asked[1]) : int(asked[2]) + 1]
            self.server.range_bytes += len(part)
            return self.reply(206, headers, part)
        if self.command == "GET":
            self.server.downloads.append(name)
            self.server.after_download(name)
        return self.reply(200, headers, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(monkeypatch, folder):
    """Points this process at a new hub, with empty caches in `folder`."""
    with Hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", hub.url)
        keep_code_in(monkeypatch, folder)
        monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # That is another host's service.
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def keep_code_in(monkeypatch, folder):
    """Models' own code is copied to a cache, and imported from there."""
    modules = str(folder / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.setattr(sys, "path", list(sys.path))
