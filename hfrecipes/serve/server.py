"""Binds the port, loads the model, and serves until the process is told to stop."""

import ipaddress
import logging
import os
import socket
from importlib.util import find_spec

from hfrecipes.errors import UserError
from hfrecipes.generate.batches import Generator
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.invocation import install_command

logger = logging.getLogger("hfrecipes")

KEY_VARIABLE = "HFRECIPES_API_KEY"


def serve(generator: Generator, name: str, defaults: GenerationOptions, host: str, port: int, key: str | None) -> None:
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise UserError(f"The server needs FastAPI and uvicorn: {install_command('serve')}")
    import uvicorn

    from hfrecipes.serve.app import build_app
    from hfrecipes.serve.worker import Worker

    key = key or os.environ.get(KEY_VARIABLE) or None
    generator.check(defaults)
    with _listen(host, port, has_key=bool(key)) as listening, Worker(generator) as worker:
        config = uvicorn.Config(build_app(worker, name, defaults, key), log_level="warning", lifespan="off", ws="none")
        address = f"[{host}]" if ":" in host else host
        logger.info(f"Serving {name} at http://{address}:{listening.getsockname()[1]} until you press Ctrl-C.")
        uvicorn.Server(config).run([listening])


def _listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UserError(f"--port takes a number from 0 to 65535, not {port}.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(f"Other machines can reach {host}, so it needs a key. Set {KEY_VARIABLE}, or --api-key.")
        listening = socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --host or --port."
        ) from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listening
