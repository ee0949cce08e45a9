"""Makes SGLang listen on the manager's Unix socket alone, and send its own requests there."""

import functools
import importlib
import os
import socket
import tempfile
import types
from typing import Any

from ..._errors import make_error

# The arguments with which SGLang starts a server that cannot be moved to a Unix socket, and their harmless values.
_OTHER_SERVERS = {
    **dict.fromkeys(("enable_http2", "grpc_mode", "encoder_only", "use_ray"), False),
    **dict.fromkeys(("grpc_port", "sidecar"), None),
    "tokenizer_worker_num": 1,
    "node_rank": 0,
}
# The manager refuses these flags itself, but cannot see an abbreviation of one, or a file given with `--config`.
_RESERVED = ("api_key", "admin_api_key", "ssl_keyfile", "ssl_certfile", "delete_ckpt_after_loading")


def unused_port() -> int:
    """Nothing listens on SGLang's own port, but it derives others from that, which two engines must not share."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def refuse_other_servers(server_args: Any) -> None:
    envs = importlib.import_module("sglang.srt.environ").envs
    names = [name for name, harmless in _OTHER_SERVERS.items() if getattr(server_args, name, harmless) != harmless]
    names += [name for name in _RESERVED if getattr(server_args, name, None)]
    refused = [f"--{name.replace('_', '-')}" for name in names]
    refused += [name for name in ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT") if getattr(envs, name).get()]
    if refused:
        message = f"sglang cannot run under the manager with {' or '.join(refused)}"
        raise make_error("bad_config", message, "remove it from the model's `args` or `env`")


def listen_on(path: str, server: Any, server_args: Any) -> None:
    """`server` is SGLang's module `http_server`."""
    config = importlib.import_module("uvicorn").Config
    config.__init__ = functools.partialmethod(config.__init__, uds=path)
    server._reserve_http_socket = lambda _: None
    server.requests = _requests_through(path, server_args.url())

    # Its processes send each other pickles over sockets that it makes in the temporary folder, and leaves there.
    folder = os.path.dirname(path)
    in_folder = functools.partial(tempfile.NamedTemporaryFile, dir=folder)
    module = importlib.import_module("sglang.srt.server_args")
    vars(module)["tempfile"] = types.SimpleNamespace(**{**vars(tempfile), "NamedTemporaryFile": in_folder})
    os.mkdir(metrics := os.path.join(folder, "metrics"))
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics


def _requests_through(path: str, url: str) -> Any:
    """A stand-in for the module `requests`, which sends what is meant for `url` to the socket at `path`."""
    requests = importlib.import_module("requests")
    urllib3 = importlib.import_module("urllib3")

    def connect(_: Any) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(path)
        except OSError:
            connection.close()
            raise
        return connection

    pool = urllib3.HTTPConnectionPool("localhost")
    pool.ConnectionCls = type("UnixConnection", (pool.ConnectionCls,), {"_new_conn": connect})
    adapter = requests.adapters.HTTPAdapter()
    adapter.get_connection_with_tls_context = adapter.get_connection = lambda *_, **__: pool
    session = requests.Session()
    session.trust_env = False  # No proxy can reach the socket.
    session.mount(url, adapter)
    return types.SimpleNamespace(**{**vars(requests), "get": session.get, "post": session.post})
