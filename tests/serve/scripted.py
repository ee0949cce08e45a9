"""An engine that does as it is told, with the arguments of llama-server or of `vllm serve`.

It notes what happens to it in the folder that SCRIPT names, where a test can also hold it up with a file.
"""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer


def value(*flags):
    return next((sys.argv[at + 1] for at, word in enumerate(sys.argv) if word in flags), None)


def note(event, **details):
    with open(Path(os.environ["SCRIPT"], "journal"), "a") as journal:
        journal.write(json.dumps({"event": event, "model": NAME, "pid": os.getpid(), **details}) + "\n")


def is_held(point):
    return Path(os.environ["SCRIPT"], f"hold-{point}").exists()


def read_weights(options):
    """Returns the first value of the weights, by which answers tell them from others. Negative ones are bad."""
    arrays = __import__("weightlift").load(options.pop("source"), framework="numpy", **options)
    if (first := int(arrays[min(arrays)].flat[0])) < 0:
        raise ValueError("these weights make no sense")
    return first


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        if "--access-log" in sys.argv:
            print(f'INFO: - "{self.requestline}"', flush=True)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def wait(self, point):
        while is_held(point):
            if select.select([self.connection], [], [], 0.01)[0]:
                note("hung up")
                raise ConnectionResetError

    def reply(self, status, body):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)

    def do_GET(self):
        self.log_message()
        if self.path == "/metrics" and (page := Path(os.environ["SCRIPT"], f"metrics-{NAME}")).exists():
            note("scraped")
            return self.reply(200, page.read_bytes())
        if "--note-checks" in sys.argv:
            note("checked")
        self.reply(int(value("--health-status") or 200), {})

    def change_adapter(self, body):
        """Refuses an adapter whose config says that it is bad."""
        if "lora_path" in body and "bad" in Path(body["lora_path"], "adapter_config.json").read_text():
            return self.reply(400, {"error": {"message": "its shapes are wrong"}})
        note(self.path.rpartition("/")[2], **body)
        self.reply(200, {})

    def swap(self, body):
        """Takes other weights if it has `--swaps`. The file `swap-fault` may hold code to run before it does."""
        global NAME, WEIGHTS
        if "--swaps" not in sys.argv:
            return self.reply(409, {"error": {"message": "it is not in the script"}})
        if self.path == "/weightlift/swap":
            note("swap", to=body["name"])
            self.wait("swap")
            try:
                exec(fault.read_text() if (fault := Path(os.environ["SCRIPT"], "swap-fault")).exists() else "")
                os.environ["_WEIGHTLIFT_HANDOVER"] = body["handover"] or ""
                NAME, WEIGHTS = body["name"], read_weights(body["loader_config"])
            except Exception as error:
                return self.reply(500, {"error": {"message": os.path.expandvars(str(error))}})
            print(f"now I am {NAME}", flush=True)
        self.reply(200, {})

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        if "?raw" in self.path:
            return self.reply(200, {"raw": raw.decode()})
        body = json.loads(raw) if self.headers["Content-Type"] == "application/json" else {}
        if self.path.endswith("_lora_adapter"):
            return self.change_adapter(body)
        if self.path.startswith("/weightlift/"):
            return self.swap(body)
        if body.get("prompt") == "Hello":
            note("probed")
            self.wait("token")
            return self.reply(
                int(value("--probe-status") or 200),
                {"error": os.path.expandvars(value("--probe-error") or "no head for that")},
            )
        note("request", tag=body.get("user"), body=body if len(raw) < 4096 else None)
        if (fields := Path(os.environ["SCRIPT"], "fields")).exists():
            body |= json.loads(fields.read_text())
        if body.get("stream"):
            return self.stream(body.get("words", ["one", "two"]))
        if text := body.get("fail with"):
            return self.reply(500, {"error": {"message": os.path.expandvars(text)}})
        self.wait("reply")
        time.sleep(body.get("pause", 0))
        seen = {"path": self.path, "headers": {name.lower(): text for name, text in self.headers.items()}}
        seen |= {"model_size": MODEL_SIZE, "weights": WEIGHTS}
        choices = [{"index": 0, "message": {"role": "assistant", "content": f"{NAME} to {body.get('user')}"}}]
        usage = {"prompt_tokens": 3, "completion_tokens": 2}
        self.reply(
            body.get("status", 200), {"choices": choices, "usage": usage, "pid": os.getpid(), "body": body, **seen}
        )

    def stream(self, words):
        """A word is a token, a dict is an event, and a list has the text of one chunk."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
        for word in (*words, None):
            data = json.dumps({"choices": [{"index": 0, "delta": {"content": word}}]}) if word else "[DONE]"
            if isinstance(word, dict):
                data = os.path.expandvars(json.dumps(word))
            event = f"data: {data}\n\n".encode()
            if isinstance(word, list):
                event = os.path.expandvars("".join(word)).encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))
            self.wait("stream")
        self.wfile.write(b"0\r\n\r\n")


def main():
    global NAME, MODEL_SIZE, WEIGHTS
    MODEL_SIZE = os.path.getsize(value("--model")) if os.path.isfile(value("--model") or "") else None
    NAME = value("--alias", "--served-model-name") or sys.argv[2]
    if "--version" in sys.argv:
        note("dry run", args=sys.argv[1:], env=dict(os.environ))
        while is_held("start"):
            time.sleep(0.05)
        if "--parses" in sys.argv or not value("--exit"):
            sys.exit()
        print(os.path.expandvars(value("--say") or ""), file=sys.stderr)
        sys.exit(int(value("--exit")))
    child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"]).pid if "--child" in sys.argv else None
    note("start", args=sys.argv[1:], env=dict(os.environ), parent=os.getppid(), child=child, folder=os.getcwd())
    ballast = b"x" * (int(value("--ballast") or 0) << 20)
    if text := value("--say"):
        print(os.path.expandvars(text), file=sys.stderr, flush=True)
    if source := value("--load"):
        __import__("weightlift").load(source, concurrency=1)
    while is_held("start"):
        if "--dots" in sys.argv:
            print(".", end="", flush=True)
        if "--chatter" in sys.argv:
            print("still loading", flush=True)
            note("chatter")
        time.sleep(0.05)
    if value("--refuse-size") == str(MODEL_SIZE):
        sys.exit("these weights make no sense")
    if code := value("--run"):
        exec(code, globals())
    if "--use-loader" in sys.argv:
        options = json.loads(value("--model-loader-extra-config"))
        arrays = __import__("weightlift").load(options.pop("source"), framework="numpy", **options)
        note("loaded", sums={name: __import__("zlib").crc32(array) for name, array in arrays.items()})
    WEIGHTS = read_weights(json.loads(value("--model-loader-extra-config"))) if "--swaps" in sys.argv else None
    if status := value("--exit"):
        sys.exit(int(status))
    ThreadingUnixStreamServer.request_queue_size, ThreadingUnixStreamServer.daemon_threads = 1024, True
    with ThreadingUnixStreamServer(value("--host", "--uds"), Handler) as server:
        server.ballast = ballast
        server.serve_forever()


if __name__ == "__main__":
    main()
