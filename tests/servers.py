"""Servers on loopback: stand-ins that a test can make misbehave, and MinIO.

conftest.py loads this as a plugin, for its fixtures. PYTEST_DONT_REWRITE
"""

import contextlib
import hashlib
import json
import os
import re
import select
import shutil
import socket
import ssl
import subprocess
import threading
import time
import traceback
import urllib.request
from dataclasses import dataclass, field
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from stat import S_ISDIR
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest


@dataclass
class Request:
    method: str
    target: str
    """As it was sent. To a proxy, that is a whole URL."""
    headers: Message
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def range(self):
        """The bytes asked for, or None."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return found and range(int(found[1]), int(found[2]) + 1)


@dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None
    """Closes the connection after this many bytes of the body."""
    stall_at: int | None = None
    """Goes silent after this many bytes of the body, until the client hangs up."""
    chunked: bool = False


def json_reply(value, status=200, headers=None):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})})


def s3_error(status, code, headers=None):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode(), headers or {})


def redirect(location, status=302):
    return Reply(status, headers={"Location": location})


def ranged(request, size, read, headers):
    """The reply for a file of `size` bytes, of which `read(start, stop)` gives a part."""
    if request.range is None:
        return Reply(200, read(0, size), headers)
    start, stop = request.range.start, min(request.range.stop, size)
    if start >= stop:
        return s3_error(416, "InvalidRange", {"Content-Range": f"bytes */{size}"})
    return Reply(206, read(start, stop), {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"})


class Server:
    """Answers 404 until it is given hooks. `log` has every request, and `bytes_sent` counts the replies' bodies."""

    address = ("127.0.0.1", 0)

    def __init__(self, certificate=None):
        """With a `trustme` certificate, it speaks HTTPS."""
        self.log, self.bytes_sent, self.connections = [], 0, 0
        self._hooks, self._crashes, self._lock, self._open = [], [], threading.RLock(), set()
        self._tls = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(self._tls)
        self._listener = _Listener(self.address, _Handler)
        self._listener.owner = self
        self.port = self._listener.server_port
        self.url = f"{'https' if certificate else 'http'}://{self.address[0]}:{self.port}"
        threading.Thread(target=self._listener.serve_forever, args=[0.005], daemon=True).start()

    def hook(self, change, *, when=lambda request: True, times=None):
        """Passes replies through `change(request, reply)`, which edits the reply or returns another.

        It applies to the first `times` requests for which `when(request)` holds. Hooks run in the order given.
        """
        self._hooks.append([change, when, float("inf") if times is None else times])

    def fail(self, status, headers=None, **which):
        self.hook(lambda request, reply: Reply(status, headers=headers or {}), **which)

    def cut(self, **which):
        """Drops the connection half-way through a body."""
        self.hook(lambda request, reply: setattr(reply, "cut_at", len(reply.body) // 2), **which)

    def stall(self, **which):
        """Goes silent half-way through a body."""
        self.hook(lambda request, reply: setattr(reply, "stall_at", len(reply.body) // 2), **which)

    def asked(self):
        """The length of each range that was asked for, less repeats: those ask again for the end of a range."""
        ranges = sorted((request for request in self.log if request.range), key=lambda request: len(request.range))
        return list({(request.path, request.range.stop): len(request.range) for request in ranges}.values())

    def reset(self):
        """Forgets the log and the counters, and keeps the hooks."""
        self.log, self.bytes_sent, self.connections = [], 0, 0

    def answer(self, request):
        return Reply(404)

    def stop(self):
        """Refuses new connections and breaks the open ones. Fails if a hook has raised."""
        self._listener.shutdown()
        self._listener.server_close()
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        assert not self._crashes, self._crashes[0]

    def _reply_to(self, request):
        with self._lock:
            hooks = [hook for hook in self._hooks if hook[2] > 0 and hook[1](request)]
            for hook in hooks:
                hook[2] -= 1
            # This comes last, since a test that sees the request in the log may then change what a `when` reads.
            self.log.append(request)
        try:
            reply = self.answer(request)
            for change, *_ in hooks:
                reply = change(request, reply) or reply
            return reply
        except Exception:
            self._crashes.append(traceback.format_exc())
            return Reply(400)


class _Listener(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        """Clients drop connections when they cancel or hedge."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        self.owner = self.server.owner
        if self.owner._tls:
            self.request = self.owner._tls.wrap_socket(self.request, server_side=True)
        with self.owner._lock:
            self.owner.connections += 1
            self.owner._open.add(self.request)
        super().setup()

    def finish(self):
        self.owner._open.discard(self.request)
        super().finish()
        self.request.close()

    def log_message(self, *args):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = self.owner._reply_to(Request(self.command, self.path, self.headers, body))
        self.send_response(reply.status)
        if self.command == "CONNECT" and reply.status == 200:
            return self.tunnel()
        framing = {"Transfer-Encoding": "chunked"} if reply.chunked else {"Content-Length": len(reply.body)}
        for name, value in {**framing, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        stop = reply.cut_at if reply.stall_at is None else reply.stall_at
        body = memoryview(reply.body)[:stop]
        with self.owner._lock:
            self.owner.bytes_sent += len(body)
        self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body) if reply.chunked else body)
        if reply.stall_at is not None:
            self.connection.recv(1)
        self.close_connection |= stop is not None

    do_PATCH = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = do_GET

    def tunnel(self):
        """Joins the client to the port that it named, on loopback whatever the host."""
        self.end_headers()
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


def stats_in(folder):
    """Each entry's name and status. A test may remove any of them, or the folder, while a request is being answered."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            with contextlib.suppress(OSError):
                yield path.name, path.stat()


class FileServer(Server):
    """Serves `root` as a web server does, and as S3 does with each folder in it a bucket. It checks no signature."""

    page_size = 1000

    def __init__(self, root, certificate=None):
        self.root = Path(root)
        super().__init__(certificate)

    def etag(self, stat):
        return f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}-{stat.st_size:x}"'

    def answer(self, request):
        bucket, _, key = request.path[1:].partition("/")
        if "list-type" in request.query and not key:
            return self._list(bucket, request.query)
        path = self.root / request.path[1:]
        # A key is text: "a//b" and "a/b/" are not "a/b", as they would be in a path.
        if {"", ".", ".."} & set(request.path[1:].split("/")) or not path.is_file():
            return s3_error(404, "NoSuchKey")
        try:
            file = path.open("rb")
        except FileNotFoundError:
            return s3_error(404, "NoSuchKey")
        with file:
            stat = os.fstat(file.fileno())
            if request.headers.get("If-Match", self.etag(stat)) != self.etag(stat):
                return s3_error(412, "PreconditionFailed")
            headers = {"ETag": self.etag(stat), "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
            return ranged(
                request, stat.st_size, lambda start, stop: os.pread(file.fileno(), stop - start, start), headers
            )

    def _list(self, bucket, query):
        if not (self.root / bucket).is_dir():
            return s3_error(404, "NoSuchBucket")
        prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
        folder = self.root / bucket / prefix
        entries = {prefix + name + "/" * S_ISDIR(stat.st_mode): stat for name, stat in stats_in(folder)}
        keys = sorted(key for key in entries if key > after)
        page, more = keys[: self.page_size], len(keys) > self.page_size
        xml = f"<Name>{bucket}</Name><EncodingType>url</EncodingType><IsTruncated>{str(more).lower()}</IsTruncated>"
        if more:
            xml += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        for key in sorted(page, key=lambda key: key.endswith("/")):
            stat, text = entries[key], quote_plus(key, safe="/")
            if key.endswith("/"):
                xml += f"<CommonPrefixes><Prefix>{text}</Prefix></CommonPrefixes>"
            else:
                xml += (
                    f"<Contents><Key>{text}</Key><ETag>{self.etag(stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
                )
        return Reply(200, f"<ListBucketResult>{xml}</ListBucketResult>".encode())


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)
    private: bool = False
    gated: bool = False


class Hub(Server):
    """The part of the Hugging Face Hub that serves models. It redirects to `cdn` for all but text files."""

    TOKEN = "hf_member_secret"
    """May read every repository."""
    STRANGER = "hf_stranger_secret"
    """Valid, but may read only the open ones."""
    page_size = 1000

    def __init__(self):
        self.repos, self.cdn, self._blobs, self._signature = {}, Server(), {}, 0
        self.cdn.hook(self._serve_blob)
        super().__init__()

    def commit(self, repo, files, ref="main"):
        """Makes `files`, a dict of paths and bytes, the whole content of a new commit, and returns its hash."""
        found = self.repos.setdefault(repo, Repo())
        commit = hashlib.sha1(f"{repo} {len(found.commits)}".encode()).hexdigest()
        found.commits[commit], found.refs[ref] = dict(files), commit
        return commit

    def expire_signatures(self):
        self._signature += 1

    def stop(self):
        super().stop()
        self.cdn.stop()

    def answer(self, request):
        route = r"(?:/api/models)?/((?:[^/]+/)?[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        if not (found := re.fullmatch(route, urlsplit(request.target).path)):
            return Reply(404)
        name, kind, revision, path = map(unquote, found.groups())
        token, repo = request.headers.get("Authorization", "").removeprefix("Bearer "), self.repos.get(name)
        if token not in ("", self.TOKEN, self.STRANGER):
            return Reply(401, headers={"X-Error-Message": "Invalid credentials in Authorization header"})
        if repo is None or (repo.private and token != self.TOKEN):
            stranger = Reply(401, headers={"X-Error-Message": "Invalid username or password."})
            return Reply(404, headers={"X-Error-Code": "RepoNotFound"}) if token else stranger
        locked_out = repo.gated and token != self.TOKEN
        if locked_out and kind == "resolve":
            return Reply(403 if token else 401, headers={"X-Error-Code": "GatedRepo"})
        commit = repo.refs.get(revision, revision)
        if commit not in repo.commits:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if kind == "revision":
            return json_reply({"id": name, "sha": commit, **self._siblings(request, repo.commits[commit])})
        if kind == "tree":
            return self._tree(request, repo.commits[commit], path, locked_out)
        return self._resolve(request, repo.commits[commit], path, commit)

    def _siblings(self, request, files):
        def sibling(path, data):
            lfs = {"lfs": {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}}
            blob = {"blobId": _git_hash(data), "size": len(data), **(lfs if _in_lfs(path) else {})}
            return {"rfilename": path, **(blob if "blobs" in request.query else {})}

        return {} if "expand" in request.query else {"siblings": [sibling(*file) for file in files.items()]}

    def _tree(self, request, files, folder, masked):
        prefix, nodes = folder + "/" * bool(folder), {}
        for path in sorted(path for path in files if path.startswith(prefix)):
            child, slash, _ = path.removeprefix(prefix).partition("/")
            if slash and request.query.get("recursive", "").lower() != "true":
                nodes[child] = {"type": "directory", "oid": "0" * 40, "size": 0, "path": prefix + child}
                continue
            data = files[path]
            nodes[path] = {"type": "file", "oid": _git_hash(data), "size": len(data), "path": path}
            if _in_lfs(path):
                oid = "*" * 64 if masked else hashlib.sha256(data).hexdigest()
                nodes[path]["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 134}
        if not nodes:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound"})
        start = int(request.query.get("cursor", 0))
        stop = start + self.page_size
        query = f"recursive={request.query.get('recursive', 'false')}&cursor={stop}"
        link = {"Link": f'<{self.url}{quote(request.path)}?{query}>; rel="next"'} if stop < len(nodes) else {}
        return json_reply(list(nodes.values())[start:stop], headers=link)

    def _resolve(self, request, files, path, commit):
        if path not in files:
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data = files[path]
        if not _in_lfs(path):
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_git_hash(data)}"'}
            return ranged(request, len(data), lambda start, stop: data[start:stop], headers)
        oid = hashlib.sha256(data).hexdigest()
        self._blobs[oid] = data
        # Another host name, since `huggingface_hub` takes every port of its endpoint's host for the Hub.
        location = f"http://localhost:{self.cdn.port}/{oid}?Signature=cdn_secret_{self._signature}"
        # The real one binds a link to the range that it was asked for.
        location += f"&range={request.headers['Range']}" if request.range else ""
        linked = {"X-Linked-ETag": f'"{oid}"', "X-Linked-Size": len(data)}
        return Reply(302, headers={"Location": location, "X-Repo-Commit": commit, **linked})

    def _serve_blob(self, request, _):
        asked = request.headers.get("Range")
        if (
            request.query.get("Signature") != f"cdn_secret_{self._signature}"
            or request.query.get("range", asked) != asked
        ):
            return s3_error(403, "AccessDenied")
        data = self._blobs[request.path[1:]]
        return ranged(request, len(data), lambda start, stop: data[start:stop], {})


def _in_lfs(path):
    return not path.endswith((".json", ".md", ".txt"))


def _git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


@dataclass
class Minio:
    url: str
    key: str = "weightlift-test"
    secret: str = "minio-test-secret"
    ca_bundle: str | None = None

    def client(self, service="s3"):
        import boto3

        keys = {"aws_access_key_id": self.key, "aws_secret_access_key": self.secret}
        return boto3.Session(**keys).client(
            service, endpoint_url=self.url, region_name="us-east-1", verify=self.ca_bundle
        )

    def upload(self, folder, bucket, prefix=""):
        """Copies what is in `folder`, making the bucket if need be, and returns the copy's URL."""
        client = self.client()
        with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=bucket)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                client.upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}".lstrip("/"))
        return f"s3://{bucket}/{prefix}"


def point_aws_at(monkeypatch, url, key="test", secret="test"):
    for name, value in {"ENDPOINT_URL": url, "ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret}.items():
        monkeypatch.setenv(f"AWS_{name}", value)


def program(name, package):
    """The path of a server's program. Without it the test skips, unless WEIGHTLIFT_TEST_ALL_SERVERS=1."""
    if path := shutil.which(name):
        return path
    _lacking(f"`{name}` is not on PATH; it is in {package}")


def need_sodium():
    from tensorizer import _crypt

    if not _crypt.available:
        _lacking("tensorizer encrypts with libsodium; it is in Debian's libsodium23")


def _lacking(why):
    (pytest.fail if _ALL_SERVERS else pytest.skip)(why)


# Read on import, since each test runs with the project's variables cleared.
_ALL_SERVERS = os.environ.get("WEIGHTLIFT_TEST_ALL_SERVERS") == "1"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def serve():
    """`serve(Server())` returns the server, and stops it after the test."""
    with contextlib.ExitStack() as stack:

        def keep(server):
            stack.callback(server.stop)
            return server

        yield keep


@pytest.fixture
def files(serve, tmp_path):
    """A `FileServer` of `tmp_path`."""
    return serve(FileServer(tmp_path))


@pytest.fixture
def hub(serve, monkeypatch):
    """An empty `Hub`, which HF_ENDPOINT names."""
    server = serve(Hub())
    for name, value in {"ENDPOINT": server.url, "HUB_DISABLE_TELEMETRY": "1", "HUB_DISABLE_XET": "1"}.items():
        monkeypatch.setenv(f"HF_{name}", value)
    return server


@contextlib.contextmanager
def running_minio(folder, authority=None):
    """With a `trustme` authority, it speaks HTTPS."""
    binary = program("minio", "conda-forge's minio-server")
    address = f"127.0.0.1:{free_port()}"
    server, tls = Minio(f"http://{address}"), ssl.create_default_context() if authority else None
    if authority:
        server = Minio(f"https://{address}", ca_bundle=str(folder / "ca.pem"))
        authority.cert_pem.write_to_path(server.ca_bundle)
        authority.configure_trust(tls)
        (certs := folder / ".minio/certs").mkdir(parents=True)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(certs / "public.crt")
        certificate.private_key_pem.write_to_path(certs / "private.key")
    settings = {"ROOT_USER": server.key, "ROOT_PASSWORD": server.secret, "BROWSER": "off", "UPDATE": "off"}
    environment = {"HOME": str(folder), **{f"MINIO_{name}": value for name, value in settings.items()}}
    arguments = [binary, "server", "--quiet", "--address", address, folder / "data"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    with (folder / "log").open("w") as log, subprocess.Popen(arguments, env=environment, stdout=log, stderr=log) as run:
        try:
            deadline = time.monotonic() + 60
            while True:
                with contextlib.suppress(OSError), direct.open(f"{server.url}/minio/health/cluster", timeout=5):
                    break
                assert run.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.05)
            yield server
        finally:
            run.kill()
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def minio_process(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def minio(minio_process, monkeypatch):
    """A real S3 server, which the AWS variables name. Its buckets last for the whole run."""
    point_aws_at(monkeypatch, minio_process.url, minio_process.key, minio_process.secret)
    return minio_process


def save_model(folder, shards=2, seed=0):
    """Saves a small model whose files are longer than the first read of a header, and returns its tensors."""
    from safetensors.torch import save_file
    from support import noise

    folder.mkdir(parents=True, exist_ok=True)
    tensors, index = {}, {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        part = {f"layers.{shard}.{n}": noise(256, 128, seed=seed * 1000 + shard * 10 + n) for n in range(3)}
        save_file(part, folder / "new")
        (folder / "new").replace(folder / name)
        tensors, index = tensors | part, index | dict.fromkeys(part, name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return tensors
