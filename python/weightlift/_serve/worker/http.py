"""A worker's HTTP server. Its only client is the manager, which has checked each request's size and JSON."""

import contextlib
import itertools
import json
import select
import traceback
from collections.abc import Callable, Generator
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from typing import Any

from .fields import Fields, Refused

Routes = dict[str, Callable[[Fields, Callable[[], bool]], Any]]
"""By path, a function of the request's fields and of a test for whether its client has left.

It returns the reply, or a generator of the reply's chunks.
"""


class _Server(ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024
    routes: Routes


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"

    def log_message(self, format: str, *args: object) -> None:
        pass

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        self._reply(200 if self.path == "/health" else 404, {})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with _as_server_error():
                answer = self._route()(_fields(body), self._has_disconnected)
                if isinstance(answer, dict):
                    return self._reply(200, answer)
                # Up to its first chunk, a stream can still fail with a status.
                first = next(answer)
        except Refused as refused:
            return self._reply(refused.status, refused.body)
        with contextlib.closing(answer):
            self._stream(first, answer)

    def _route(self) -> Callable[..., Any]:
        if route := self.server.routes.get(path := self.path.partition("?")[0]):
            return route
        raise Refused(f"this model has no route {path}", f"use {' or '.join(self.server.routes)}", "unsupported", 404)

    def _has_disconnected(self) -> bool:
        """Whether the manager has closed the connection.

        It sends nothing more before it has its answer, so a readable socket means the end of the stream.
        """
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(0))

    def _reply(self, status: int, value: object) -> None:
        body = json.dumps(value, allow_nan=False).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, first: object, rest: Generator[object, None, None]) -> None:
        """Sends the chunks as server-sent events. An error after the first is sent as an event too."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            with _as_server_error():
                for chunk in itertools.chain([first], rest):
                    self._event(json.dumps(chunk))
        except Refused as refused:
            self._event(json.dumps(refused.body))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))


def _fields(body: bytes) -> Fields:
    try:
        value = json.loads(body)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair is valid JSON, but not text.
        return Fields(value)
    except (ValueError, RecursionError):
        raise Refused("the body is not JSON with valid Unicode text", "send such an object") from None


@contextlib.contextmanager
def _as_server_error() -> Generator[None, None, None]:
    """Logs an unexpected exception, and turns it into a `Refused` with the status 500."""
    try:
        yield
    except (Refused, ConnectionError):
        raise
    except Exception as error:
        traceback.print_exc()
        hint = "the server's log has the whole error"
        raise Refused(f"the model failed: {last_line(error)}", hint, "engine_failed", 500) from None


def last_line(error: Exception) -> str:
    """The last line of an error's message. OpenVINO's messages start with a location in its source code."""
    return str(error).strip().rpartition("\n")[2]


def serve(socket_path: str, routes: Routes) -> None:
    with _Server(socket_path, _Handler) as server:
        server.routes = routes
        server.serve_forever()
