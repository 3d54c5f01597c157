"""Starts `hfrecipes serve`, and sets 64 clients at once against one. With --requests, it also watches its memory.

python benchmarks/server_load.py RUN FILE [--requests 10000] [--max-new-tokens 32]

FILE has an input on each line.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil

CLIENTS = 64


def measure(port: int, server: psutil.Process, given: argparse.Namespace) -> None:
    def ask(text: str) -> str:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": given.max_new_tokens}
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/chat/completions", json.dumps(body))
            return json.loads(connection.getresponse().read())["choices"][0]["message"]["content"]

    def rate(texts: list[str], clients: int) -> tuple[list[str], float]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(ask, texts)), len(texts) / (time.perf_counter() - start)

    texts = list(itertools.islice(itertools.cycle(given.file.read_text(encoding="utf-8").splitlines()), CLIENTS))
    ask(texts[0])
    (alone, one), (together, many) = rate(texts, 1), rate(texts * 2, CLIENTS)
    same = sum(a == b for a, b in zip(alone * 2, together, strict=True))
    print(f"Requests a second: {one:.2f} for one client, {many:.2f} for {CLIENTS}. That is {many / one:.1f}×.")
    print(f"{same} of {len(together)} answers are those given alone.", flush=True)
    for done in range(0, given.requests, 1000):
        rate([f"{texts[at % CLIENTS]} {at}" for at in range(done, done + 1000)], CLIENTS)
        print(f"{done + 1000:,} requests: {server.memory_info().rss / 1e6:.1f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("file", type=Path)
    parser.add_argument("--requests", type=int, default=0)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    given = parser.parse_args()
    command = [sys.executable, "-m", "hfrecipes", "serve", given.run, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(found[1]) for line in server.stderr or () if (found := re.search(r"\.1:(\d+)", line)))
            measure(port, psutil.Process(server.pid), given)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
