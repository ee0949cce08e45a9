"""Runs `weightlift serve` and talks to it."""

import contextlib
import http.client
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import openai
from prometheus_client.parser import text_string_to_metric_families
from servers import free_port
from support import eventually


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def descendants(pid):
    """The living descendants of a process."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text(errors="replace").rpartition(")")[2].split()[1])
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor and is_alive(child)]
    return found[1:]


def tcp_listeners(pids):
    """The addresses on which these processes listen."""
    links = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    links.add(os.readlink(descriptor))
    rows = (line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:])
    found = []
    for row in (row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links):
        host, port = row[1].split(":")
        # Each 32-bit word of the address is in the machine's byte order.
        words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
        address = ipaddress.ip_address(b"".join(words))
        found.append((getattr(address, "ipv4_mapped", None) or address, int(port, 16)))
    return found


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(os.fspath(value) if isinstance(value, Path) else value, ensure_ascii=False)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    def error(self, status, code, *texts):
        """Checks that it is this error, with a hint, and that its message or hint has each text."""
        error = self.json["error"]
        assert (self.status, error["code"]) == (status, code), self.text
        assert error["hint"]
        for text in texts:
            assert text in f"{error['message']}\n{error['hint']}", self.text
        return error


class Manager:
    def __init__(self, folder):
        self.folder, self.config, self.process = folder, folder / "weightlift.toml", None
        self.command = [sys.executable, "-m", "weightlift"]

    def configure(self, models, engines=(), **server):
        tables = {"server": {"cache_dir": self.folder / "cache", **server}, "engines": dict(engines), "models": models}
        lines = (
            f"{table}.{toml(key)} = {toml(value)}" for table, keys in tables.items() for key, value in keys.items()
        )
        self.write("\n".join(lines) + "\n")

    def write(self, text):
        (self.folder / "next").write_bytes(text.encode() if isinstance(text, str) else text)
        (self.folder / "next").replace(self.config)

    def start(self, *args, **options):
        return self.launch("serve", "--port", "0", *(args or ["--config", self.config]), **options)

    def ovms(self, *args):
        """Returns once each model has loaded or failed."""
        self.launch("ovms", "--rest_bind_address", "127.0.0.1", "--rest_port", free_port(), *args)
        eventually(lambda: self.get("/v2/health/ready").status == 200, 200)
        return self

    def ovms_status(self, name):
        """Its state, and the code and the message of its error."""
        (version,) = self.get("/v1/config").json[name]["model_version_status"]
        return version["state"], version["status"]["error_code"], version["status"]["error_message"]

    def launch(self, *args, **options):
        words = [*self.command, *map(str, args)]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=log, **options)
        listening = eventually(lambda: re.search(r"listening on http://\S+:(\d+)", self.log) or self.process.poll())
        assert self.process.poll() is None, self.log
        self.port = int(listening[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
            self.process.send_signal(signal.SIGINT)
            try:
                self.process.wait(30)
            finally:
                self.process.kill()
        if self.process:
            print(self.log)
            assert "panicked" not in self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def send(self, method, path, body=None, headers=None):
        """Returns the connection, from which the reply has yet to be read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=280)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def request(self, *args, **options):
        return finish(self.send(*args, **options))

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def begin_chat(self, model, headers=None, **fields):
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], **fields}
        return self.send("POST", "/v1/chat/completions", body, headers)

    def chat(self, model, **fields):
        return finish(self.begin_chat(model, **fields))

    def act(self, model, action, **options):
        return self.request("POST", f"/api/models/{quote(model, safe='')}/{action}", **options)

    def client(self, key="none", prefix="v1"):
        return openai.OpenAI(base_url=f"{self.url}/{prefix}", api_key=key, max_retries=0, timeout=280)

    def models(self):
        return {model["name"]: model for model in self.get("/api/models").json}

    def metrics(self):
        """Each sample's value, by its name without `weightlift_` and the values of its labels."""
        samples = (it for family in text_string_to_metric_families(self.get("/metrics").text) for it in family.samples)
        return {(it.name.removeprefix("weightlift_"), *it.labels.values()): it.value for it in samples}

    def states(self):
        return {name: model["state"] for name, model in self.models().items()}

    def wait_for(self, name, **wanted):
        """Returns the model's object, once it has these values."""

        def matching():
            model = self.models().get(name, {})
            return wanted.items() <= model.items() and model

        return eventually(matching, 200)


def finish(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


def read_reply(client, size=None):
    """Reads a reply from a plain socket, with all of its body or only `size` bytes."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read(size).decode())
