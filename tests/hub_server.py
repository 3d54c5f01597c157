"""A loopback stand-in for the Hub, which the real client talks to."""

import base64
import json
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

TOKEN = "hf_testtoken"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.files, self.blobs = {}, {}, {}
        self.use_lfs = False
        self.refuse_with = None
        self.hiccups = []
        self.account = {"name": "me"}
        self.titles, self.requests, self.answers = {}, [], {}
        self.models = {}
        """Each model's commits, oldest first, as a folder for each commit's hash."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def is_scripted(self):
        self.server.requests.append(f"{self.command} {self.path}")
        for part, (status, body) in self.server.answers.items():
            if part in self.path:
                self.reply(body, status)
                return True
        return False

    def serve_model(self, repo, revision, name):
        commits = self.server.models[repo]
        commit = list(commits)[-1] if revision == "main" else revision
        if commit not in commits:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        if not (commits[commit] / name).is_file():
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        content = (commits[commit] / name).read_bytes()
        return self.reply(content, X_Repo_Commit=commit, ETag=f'"{sha1(content).hexdigest()}"')

    def tree(self):
        def entry(path, content):
            commit = {"id": "0" * 40, "title": self.server.titles.get(path), "date": "2025-03-01T00:00:00.000Z"}
            known = {"lastCommit": commit} if commit["title"] else {}
            return {"type": "file", "path": path, "size": len(content), "oid": "0" * 40, **known}

        return [entry(path, content) for path, content in self.server.files.items()]

    def do_GET(self):
        if self.is_scripted():
            return None
        repo, _, rest = self.path[1:].partition("/resolve/")
        if repo in self.server.models:
            return self.serve_model(repo, *rest.split("/", 1))
        if self.path.startswith("/api/models/") and "/tree/" in self.path:
            pushed = "/".join(self.path.split("/")[3:5]) in self.server.repos
            return self.reply(self.tree()) if pushed else self.reply({}, 404, X_Error_Code="EntryNotFound")
        if "whoami" in self.path:
            allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            return self.reply(self.server.account, 200 if allowed else 401)
        gated = "/gated/" in self.path
        return self.reply({}, 403 if gated else 404, X_Error_Code="GatedRepo" if gated else "RepoNotFound")

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.is_scripted():
            return None
        if hub.hiccups and "/commit/" in self.path:
            return self.reply({"error": "later"}, hub.hiccups.pop())
        if hub.refuse_with:
            return self.reply({"error": "no"}, hub.refuse_with)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'me'}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(
                name, "private" if asked.get("private") or asked.get("visibility") == "private" else "public"
            )
            return self.reply({"url": f"{hub.url}/{name}"}, status)
        if "/preupload/" in self.path:
            modes = {
                each["path"]: hub.use_lfs and each["path"].endswith(".safetensors")
                for each in json.loads(body)["files"]
            }
            files = [
                {"path": path, "uploadMode": "lfs" if lfs else "regular", "shouldIgnore": False}
                for path, lfs in modes.items()
            ]
            return self.reply({"files": files})
        if self.path.endswith("/objects/batch"):
            objects = [
                each | {"actions": {"upload": {"href": f"{hub.url}/blob/{each['oid']}"}}}
                for each in json.loads(body)["objects"]
            ]
            return self.reply({"transfer": "basic", "objects": objects})
        if "/commit/" in self.path:
            for entry in map(json.loads, body.splitlines()):
                value = entry["value"]
                if entry["key"] == "header":
                    title = value["summary"]
                    continue
                hub.titles[value["path"]] = title
                if entry["key"] == "deletedFile":
                    del hub.files[value["path"]]
                elif entry["key"] == "file":
                    hub.files[value["path"]] = base64.b64decode(value["content"])
                elif entry["key"] == "lfsFile":
                    hub.files[value["path"]] = hub.blobs[value["oid"]]
            return self.reply({"commitUrl": f"{hub.url}/me/model/commit/{'0' * 40}", "commitOid": "0" * 40})
        return self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)


@contextmanager
def serving():
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()


@pytest.fixture
def hub(monkeypatch):
    with serving() as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        # transformers keeps one client, which would retry an earlier test's server for 23 seconds.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
