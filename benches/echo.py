"""An engine that answers at once with its own address, so that a request to it times only the way there."""

import json
import socket
import sys
import threading


def answer(connection: socket.socket, reply: bytes) -> None:
    with connection, connection.makefile("rb") as lines:
        length = 0
        for line in lines:
            if line.lower().startswith(b"content-length:"):
                length = int(line[15:])
            elif line == b"\r\n":
                lines.read(length)
                connection.sendall(reply)
                length = 0


if __name__ == "__main__":
    path = sys.argv[sys.argv.index("--host") + 1]
    body = json.dumps(path)
    reply = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        while True:
            threading.Thread(target=answer, args=(server.accept()[0], reply), daemon=True).start()
