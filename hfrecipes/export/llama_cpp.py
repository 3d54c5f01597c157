"""Runs llama.cpp's own programs: its quantizer, and its server on a loopback port for as long as it is needed."""

import json
import logging
import os
import secrets
import shutil
import socket
import subprocess
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import torch
from transformers import GenerationConfig

from hfrecipes.errors import UserError
from hfrecipes.export.base import ExportEngine, next_seed
from hfrecipes.generate.engine import end_ids
from hfrecipes.generate.fast.loops import StopCondition
from hfrecipes.limits import MAX_GGUF_TOKENS
from hfrecipes.runs.writing import Json

logger = logging.getLogger("hfrecipes")

FILE = "model.gguf"


def find_program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise UserError(
            f"GGUF needs llama.cpp's {name} on the PATH: `brew install llama.cpp`, `winget install llama.cpp`, "
            "or `conda install -c conda-forge llama.cpp`."
        )
    return path


def quantize(source: Path, target: Path, size: str) -> None:
    command = [find_program("llama-quantize"), str(source.absolute()), str(target.absolute()), size.upper()]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        raise UserError(f"llama-quantize failed: {_last_words(done.stderr)}")


def _last_words(log: bytes) -> str:
    lines = log.decode(errors="replace").strip().splitlines()
    return " ".join([line for line in lines if "error" in line.lower()][:2] or lines[-2:])


class _Server:
    def __init__(self, path: Path, window: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._key, self._log = secrets.token_hex(16), TemporaryFile()  # noqa: SIM115
        flags = {"--model": path.absolute(), "--host": "127.0.0.1", "--port": self._port, "--parallel": 1}
        flags |= {"--ctx-size": window, "--threads": torch.get_num_threads()}
        process = subprocess.Popen(
            [find_program("llama-server"), "--jinja", *(str(word) for pair in flags.items() for word in pair)],
            env=os.environ | {"LLAMA_API_KEY": self._key},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self.close = weakref.finalize(self, _stop, process, self._log)
        while process.poll() is None:
            with suppress(ConnectionError):
                if self._ask("GET", "/health", None)[0] == 200:
                    return
            time.sleep(0.05)
        raise UserError(f"llama-server cannot load {path}: {self._said()}")

    def _said(self) -> str:
        self._log.seek(0)
        return _last_words(self._log.read())

    def _ask(self, method: str, route: str, body: str | None) -> tuple[int, Json]:
        with closing(HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {"Authorization": f"Bearer {self._key}", "Content-Type": "application/json"}
            connection.request(method, route, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def post(self, route: str, **fields: object) -> Json:
        try:
            status, answer = self._ask("POST", route, json.dumps(fields))
        except ConnectionError as error:
            raise UserError(f"llama-server has stopped: {self._said()}") from error
        if status != 200 and answer["error"]["message"].startswith("Failed to parse input"):
            logger.warning("llama-server withholds an output that has a broken character, so that one is empty.")
            return {"tokens": []}
        if status != 200:
            raise UserError(f"llama-server refuses a request: {answer['error']['message']}")
        return answer


def _stop(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    log.close()


class LlamaCppEngine(ExportEngine):
    title = "llama.cpp"
    has_beams = False

    @property
    def positions(self) -> int:
        return min(self.spec.positions or MAX_GGUF_TOKENS, MAX_GGUF_TOKENS)

    @cached_property
    def _server(self) -> _Server:
        return _Server(self.folder / FILE, self.positions)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        config = GenerationConfig.from_pretrained(self.folder)
        if (config.num_beams or 1) > 1:
            logger.info("llama.cpp has no beams, so it takes the likeliest token each time.")
            config.update(num_beams=1, length_penalty=None, early_stopping=None)
        return config

    def generate(
        self, prompts: Sequence[list[int]], config: GenerationConfig, stops: Sequence[StopCondition | None] = ()
    ) -> list[list[int]]:
        config, server = self._search(config, ["suppress_tokens"]), self._server
        if config.num_beams > 1 or end_ids(config) != end_ids(self.generation_config):
            raise UserError("llama.cpp has no beams, and its end tokens are fixed. Leave those out, or --engine.")
        if config.no_repeat_ngram_size:
            logger.warning("llama.cpp has no no_repeat_ngram_size, so its outputs may repeat themselves.")
        options = {"n_predict": config.max_new_tokens, "return_tokens": True, "samplers": ["top_k"], "top_k": 1}
        options["logit_bias"] = [[token, False] for token in config.suppress_tokens or ()]
        if config.do_sample:
            options |= {"samplers": ["temperature", "top_k", "top_p"], "temperature": config.temperature}
            options |= {"top_k": config.top_k or 0, "top_p": config.top_p}
        # One at a time, and each from its start: a shared batch or a cached prefix changes how the sums are rounded.
        return [
            server.post("/completion", prompt=ids, seed=next_seed(), cache_prompt=False, **options)["tokens"]
            for ids in prompts
            for _ in range(config.num_return_sequences)
        ]

    def own_tokens(self, text: str) -> list[int]:
        return list(self._server.post("/tokenize", content=text, add_special=True)["tokens"])

    def own_prompt(self, turns: list[dict[str, str]]) -> list[int]:
        return self.own_tokens(self._server.post("/apply-template", messages=turns)["prompt"])

    def stops_at(self, token: int) -> bool:
        """It is made to write the token."""
        forced = {"logit_bias": [[token, 1000]], "temperature": 0, "n_predict": 2}
        return bool(self._server.post("/completion", prompt=self.own_tokens("a"), **forced)["stop_type"] == "eos")

    def close(self) -> None:
        if server := vars(self).pop("_server", None):
            server.close()
