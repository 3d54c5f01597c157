"""A loopback stand-in for the Hub, which the real client talks to."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_testtoken"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.files, self.blobs = {}, {}, {}
        self.use_lfs = False
        self.refuse_with = None
        self.hiccups = []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        if "whoami" in self.path:
            allowed = self.headers.get("Authorization") == f"Bearer {TOKEN}"
            return self.reply({"name": "me"}, 200 if allowed else 401)
        gated = "/gated/" in self.path
        return self.reply({}, 403 if gated else 404, X_Error_Code="GatedRepo" if gated else "RepoNotFound")

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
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
                if entry["key"] == "file":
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
