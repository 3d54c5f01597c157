"""The real `datasets` client against a loopback Hub, in a new process because the endpoint is read on import."""

import io
import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

COMMIT = "c" * 40
README = """---
configs:
- config_name: 2023.en
  data_files: [{split: train, path: en.parquet}]
- config_name: 2023.de
  data_files: [{split: train, path: de.parquet}]
- config_name: parts
  data_files: [{split: train, path: [en.parquet, de.parquet]}, {split: test, path: de.parquet}]
---
"""
CLIENT = """
import json, sys, time
from hfrecipes.data import hub
from hfrecipes.data.records import Reading
from hfrecipes.data.spec import Data
from hfrecipes.data.table import read_table
from hfrecipes.errors import UserError

results = {}
for case, name, cap in json.loads(sys.argv[1]):
    hub.PROBE_SECONDS = 0.5 if case == "silent" else 30
    start = time.monotonic()
    try:
        hub.SCANNED_ROWS = 20 if "large" in case else 1000
        reading = Reading(splits=("validation", "test") if "scored" in case else ("train",), sample="sample" in case)
        table = read_table(name, Data(columns={"text": str}), max_rows=cap, reading=reading)
        results[case] = [table.kind, table.name, table.read, table.capped, table.rows[-1]["text"]]
        results[case + " texts"] = list(table.rows["text"])
    except UserError as error:
        results[case] = [type(error).__name__, str(error), time.monotonic() - start]
print(json.dumps(results))
"""


def parquet(word):
    out = io.BytesIO()
    pq.write_table(pa.table({"id": range(50), "text": [f"{word} {n}" for n in range(50)]}), out, row_group_size=10)
    return out.getvalue()


FILES = {"README.md": README.encode(), "en.parquet": parquet("Article"), "de.parquet": parquet("Artikel")}
ENTRIES = [{"type": "file", "path": name, "size": len(body), "oid": "0" * 40} for name, body in FILES.items()]


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.rpartition("/")[2]
        if path == "/api/datasets":
            self.answer(*((403,) if self.server.models_only else (200, [{"id": "acme/wiki"}])))
        elif name == "silent":
            self.server.finished.wait(30)
        elif name == "hangs-up":
            self.close_connection = True
        elif name in ("busy", "gated"):
            self.answer(503) if name == "busy" else self.answer(403, X_Error_Code="GatedRepo")
        elif "acme/wiki" not in path:
            self.server.models_only = name == "mirrored"
            self.answer(404, X_Error_Code="RepoNotFound")
        elif "/resolve/" in path and name in FILES:
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            body = FILES[name][int(first) : int(last) + 1 if last else None]
            self.answer(206 if "Range" in self.headers else 200, body, ETag=f'"{sha1(FILES[name]).hexdigest()}"')
        elif path.endswith(f"/tree/{COMMIT}"):
            self.answer(200, ENTRIES)
        elif "/resolve/" in path or "/tree/" in path:
            self.answer(404, X_Error_Code="EntryNotFound")
        else:
            self.answer(200, {"id": "acme/wiki", "sha": COMMIT})

    do_HEAD = do_GET

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()).get("paths", [])
        self.answer(200, [entry for entry in ENTRIES if entry["path"] in paths])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cases = [
        ("capped", "acme/wiki:2023.en", 12),
        ("whole", "acme/wiki:2023.de", 50),
        ("sample", "acme/wiki:parts", 12),
        ("large sample", "acme/wiki:parts", 12),
        ("scored", "acme/wiki:parts", None),
        ("scored by name", "acme/wiki:parts@train", None),
        ("no split", "acme/wiki:parts@dev", None),
        ("no config", "acme/wiki", 5),
        *((name, f"acme/{name}", 5) for name in ("typo", "gated", "mirrored", "busy", "hangs-up", "silent")),
    ]
    home = tmp_path_factory.mktemp("hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.finished, server.models_only = threading.Event(), False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # `datasets` would count the download at a host of its own.
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", CLIENT, json.dumps(cases)]
        try:
            done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=120)
        finally:
            server.finished.set()
            server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


@pytest.mark.slow
def test_a_stream_stops_at_the_cap(client):
    assert client["capped"] == ["hub", "acme/wiki:2023.en", 12, True, "Article 11"]
    assert client["whole"] == ["hub", "acme/wiki:2023.de", 50, False, "Artikel 49"]


def test_a_limit_samples_all_of_a_sorted_data_set_and_each_shard_of_a_large_one(client):
    for case in ("sample", "large sample"):
        assert client[case][2:4] == [12, True]
        assert {text.split()[0] for text in client[f"{case} texts"]} == {"Article", "Artikel"}
    assert max(int(text.split()[1]) for text in client["sample texts"]) > 30
    assert client["stderr"].count("is large, so data.limit samples the 20 rows") == 1


def test_rows_to_score_come_from_the_evaluation_split_unless_one_is_named(client):
    assert client["scored texts"] == [f"Artikel {number}" for number in range(50)]
    assert client["scored by name"][2] == 100
    assert "has no split dev, only train" in client["no split"][1]


@pytest.mark.parametrize(
    ("case", "fix"), [("no config", "acme/wiki:CONFIG"), ("typo", "Check the spelling"), ("gated", "Ask for access")]
)
def test_a_wrong_name_is_not_an_unreachable_hub(client, case, fix):
    kind, message, _ = client[case]
    assert kind == "UserError"
    assert fix in message


@pytest.mark.parametrize("case", ["mirrored", "busy", "hangs-up", "silent"])
def test_an_unreachable_hub_is_reported_at_once_and_quietly(client, case):
    kind, message, seconds = client[case]
    assert kind == "HubUnreachable"
    assert "--data" in message
    assert seconds < 5
    assert "Retry" not in client["stderr"]
