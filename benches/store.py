"""A folder served on loopback as S3, with a network's delays and faults. It checks no signature.

Each folder in the root is a bucket. GET /_stats returns and resets the counters.

It takes uploads too. Joining parts costs a real store's client nothing, so a file of several parts has only its size
until it is first read, or until GET /_join.
"""

import contextlib
import fcntl
import json
import mmap
import os
import random
import re
import shutil
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from email.utils import formatdate
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

STEP = 1 << 20
PAGE = 1000
SECTOR = 4096


@dataclass(frozen=True)
class Profile:
    latency: float = 0  # seconds before each reply
    per_connection: float = 0  # bytes per second; 0 is unlimited
    link: float = 0  # bytes per second over all connections
    slow: float = 0  # share of large replies that crawl at 1 MB/s
    faults: float = 0  # share of object reads answered 503 or 500, cut short, or stalled
    tls: bool = False
    uncached: bool = False  # read around the page cache, which a large model would churn, and keep no parts


S3 = Profile(latency=0.04, per_connection=90e6, link=3.125e9)  # a 25 Gbit/s host
PROFILES = {
    "s3": S3,
    "tls": replace(S3, tls=True),
    "s3, uncached": replace(S3, uncached=True),
    "tail": replace(S3, slow=0.02),
    "flaky": replace(S3, faults=0.05),
    "a link of 25 MB/s": replace(S3, link=25e6),
    "0.5 MB/s for each connection": replace(S3, per_connection=0.5e6),
}


def authority_of(url: str) -> Path:
    """The certificate that vouches for a store that speaks TLS."""
    return Path(tempfile.gettempdir(), f"weightlift-bench-{urlsplit(url).port}.pem")


def parts_of(root: Path, url: str) -> Path:
    """The folder in which a store keeps what it is receiving."""
    return root / f".parts-{urlsplit(url).port}"


def client_environment(url: str) -> dict[str, str]:
    """Variables that point an AWS client at this store and keep it from asking anywhere else."""
    trusting = ("AWS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE") if url.startswith("https:") else ()
    return {
        **dict.fromkeys(trusting, str(authority_of(url))),
        "AWS_ENDPOINT_URL": url,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Store(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, root: Path, profile: Profile, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.profile, self.rng = root, profile, random.Random(seed)
        self.lock, self.link_free_at, self.stats = threading.Lock(), 0.0, Counter[str]()
        self.uploads: dict[str, dict[int, int]] = {}  # the size of each part, by upload and part number
        self.unjoined: dict[Path, list[Path]] = {}
        self.join_lock = threading.Lock()
        self.url = f"{'https' if profile.tls else 'http'}://127.0.0.1:{self.server_port}"
        if profile.tls:
            import trustme

            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(authority_of(self.url))
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def count(self, name: str, amount: int = 1) -> None:
        with self.lock:
            self.stats[name] += amount

    def reserve_link(self, size: int) -> float:
        """Return the time at which the shared link has carried `size` more bytes."""
        if not self.profile.link:
            return 0.0
        with self.lock:
            start = max(self.link_free_at, time.monotonic() - 0.005)
            self.link_free_at = start + size / self.profile.link
            return self.link_free_at

    def part_path(self, upload: str, number: int) -> Path:
        return parts_of(self.root, self.url) / f"{upload}-{number}"

    def join(self, path: Path) -> None:
        """Fills a file from its parts, if it still lacks them, and keeps its ETag."""
        if path not in self.unjoined:
            return
        with self.join_lock:
            if path in self.unjoined:
                stat = path.stat()
                with path.open("r+b") as file:
                    for part in self.unjoined[path]:
                        file.write(part.read_bytes())
                        part.unlink()
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
                del self.unjoined[path]

    def handle_error(self, request: object, client_address: object) -> None:
        """Clients drop connections when they cancel or hedge; that is not an error."""


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'


class Handler(BaseHTTPRequestHandler):
    server: Store
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @cached_property
    def buffer(self) -> memoryview:
        return memoryview(mmap.mmap(-1, STEP + SECTOR))

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/_stats":
            stats, self.server.stats = self.server.stats, Counter()
            return self.reply(200, json.dumps(stats).encode(), "application/json")
        if url.path == "/_join":
            for path in list(self.server.unjoined):
                self.server.join(path)
            return self.reply(200, b"")
        self.server.count("requests")
        time.sleep(self.server.profile.latency)
        bucket, _, key = unquote(url.path).lstrip("/").partition("/")
        folder = self.server.root / bucket
        if bucket in ("", ".", "..") or not os.path.isdir(folder):
            return self.error(404, "NoSuchBucket")
        # A key is text: "a//b" and "a/b/" are not "a/b", as they would be in a path.
        if not {"", ".", ".."} & set(key.split("/")) and os.path.isfile(folder / key):
            self.server.join(folder / key)
            return self.get_object(folder / key)
        if key:
            return self.error(404, "NoSuchKey")
        if "uploads" in dict(parse_qsl(url.query, keep_blank_values=True)):
            return self.reply(200, b"<ListMultipartUploadsResult></ListMultipartUploadsResult>")
        return self.list_objects(folder, dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        bucket, _, key = unquote(url.path).lstrip("/").partition("/")
        upload, number = query.get("uploadId", ""), int(query.get("partNumber", 0))
        server.count("requests")
        body = server.part_path(uuid.uuid4().hex, 0)
        body.parent.mkdir(exist_ok=True)
        with body.open("wb", buffering=0) as file:
            size = self.receive_body(None if number and server.profile.uncached else file)
        time.sleep(server.profile.latency)
        try:
            if bucket in ("", ".", "..") or not (server.root / bucket).is_dir():
                return self.error(404, "NoSuchBucket")
            if {"", ".", ".."} & set(key.split("/")):
                return self.error(400, "InvalidArgument")
            if "uploads" in query:
                server.uploads[upload := uuid.uuid4().hex] = {}
                return self.result("InitiateMultipartUpload", Bucket=bucket, Key=key, UploadId=upload)
            if upload and upload not in server.uploads:
                return self.error(404, "NoSuchUpload")
            if number:
                body.rename(server.part_path(upload, number))
                server.uploads[upload][number] = size
                return self.reply(200, b"", tag=f'"{upload}"')
            if upload and self.command == "DELETE":
                del server.uploads[upload]
                return self.reply(204, b"")
            with server.join_lock:
                return self.change_object(server.root / bucket / key, body, upload)
        finally:
            body.unlink(missing_ok=True)

    do_POST = do_DELETE = do_PUT

    def receive_body(self, file: BinaryIO | None) -> int:
        size, began, received = int(self.headers.get("Content-Length", 0)), time.monotonic(), 0
        while received < size:
            step = self.rfile.readinto(self.buffer[: min(STEP, size - received)])
            if not step:
                raise ConnectionError
            if file:
                file.write(self.buffer[:step])
            received += step
            rate = self.server.profile.per_connection
            due = max(began + received / rate if rate else 0.0, self.server.reserve_link(step))
            time.sleep(max(0.0, due - time.monotonic()))
        self.server.count("received", size)
        return size

    def change_object(self, path: Path, body: Path, upload: str) -> None:
        """Removes an object, or makes it from the request's body or from an upload's parts."""
        server, tag = self.server, etag(path.stat()) if path.is_file() else None
        if self.headers.get("If-Match", tag) != tag or (tag and "If-None-Match" in self.headers):
            return self.error(412, "PreconditionFailed")
        server.unjoined.pop(path, None)
        if self.command == "DELETE":
            path.unlink(missing_ok=True)
            return self.reply(204, b"")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not upload:
            return self.reply(200, b"", tag=etag(body.rename(path).stat()))
        sizes = server.uploads.pop(upload)
        os.truncate(body, sum(sizes.values()))
        server.unjoined[path] = [server.part_path(upload, number) for number in sorted(sizes)]
        return self.result("CompleteMultipartUpload", ETag=etag(body.rename(path).stat()))

    def result(self, action: str, **fields: str) -> None:
        inner = "".join(f"<{name}>{escape(value)}</{name}>" for name, value in fields.items())
        self.reply(200, f"<{action}Result>{inner}</{action}Result>".encode())

    def reply(self, status: int, body: bytes, kind: str = "application/xml", tag: str = "") -> None:
        self.send_response(status)
        if tag:
            self.send_header("ETag", tag)
        self.send_header("Content-Type", kind)
        self.send_header("x-amz-bucket-region", "us-east-1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def error(self, status: int, code: str) -> None:
        self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def list_objects(self, folder: Path, query: dict[str, str]) -> None:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        after = query.get("continuation-token") or query.get("start-after") or query.get("marker", "")
        encoded = query.get("encoding-type") == "url"
        text: Callable[[str], str] = quote if encoded else escape
        entries: dict[str, os.stat_result | None] = {}
        for parent, _, names in os.walk(folder / prefix.rpartition("/")[0]):
            for path in (Path(parent, name) for name in names):
                key = path.relative_to(folder).as_posix()
                if key.startswith(prefix) and path.exists():
                    cut = key.find(delimiter, len(prefix)) if delimiter else -1
                    entries[key[: cut + 1] if cut >= 0 else key] = None if cut >= 0 else path.stat()
        keys = sorted(k for k in entries if k > after)
        page = keys[: min(PAGE, int(query.get("max-keys", PAGE)))]
        more = len(page) < len(keys)
        xml = [f"<ListBucketResult><Name>{escape(folder.name)}</Name><Prefix>{text(prefix)}</Prefix>"]
        xml.append(f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(more).lower()}</IsTruncated>")
        if encoded:
            xml.append("<EncodingType>url</EncodingType>")
        if more and page:
            xml.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
            if "list-type" not in query:
                xml.append(f"<NextMarker>{text(page[-1])}</NextMarker>")
        for key in page:
            if stat := entries[key]:
                modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
                xml.append(
                    f"<Contents><Key>{text(key)}</Key><LastModified>{modified}</LastModified>"
                    f"<ETag>{escape(etag(stat))}</ETag><Size>{stat.st_size}</Size></Contents>"
                )
        xml += [f"<CommonPrefixes><Prefix>{text(k)}</Prefix></CommonPrefixes>" for k in page if not entries[k]]
        self.reply(200, "".join([*xml, "</ListBucketResult>"]).encode())

    def get_object(self, path: Path) -> None:
        profile, rng = self.server.profile, self.server.rng
        fault = rng.choice(["503", "500", "cut", "stall"]) if rng.random() < profile.faults else ""
        if fault:
            self.server.count("fault_" + fault)
        if fault in ("503", "500"):
            return self.error(int(fault), {"503": "SlowDown", "500": "InternalError"}[fault])
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            if self.headers.get("If-Match", "*").strip('"') not in ("*", etag(stat).strip('"')):
                return self.error(412, "PreconditionFailed")
            start, end = 0, stat.st_size
            if ranged := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
                first, last = ranged.groups()
                start = int(first) if first else max(0, end - int(last))
                end = min(end, int(last) + 1) if first and last else end
                if start >= end:
                    return self.error(416, "InvalidRange")
            self.send_response(206 if ranged else 200)
            if ranged:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{stat.st_size}")
            self.send_header("Content-Length", str(end - start))
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("ETag", etag(stat))
            self.send_header("Last-Modified", formatdate(stat.st_mtime, usegmt=True))
            self.end_headers()
            if self.command == "HEAD":
                return None
            crawl = end - start >= STEP and rng.random() < profile.slow
            if crawl:
                self.server.count("slow")
            self.send_body(file, start, (start + end) // 2 if fault else end, crawl)
        if fault == "stall":
            self.connection.settimeout(120)
            with contextlib.suppress(OSError):
                self.connection.recv(1)
        if fault:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        return None

    def send_body(self, file: BinaryIO, start: int, end: int, crawl: bool) -> None:
        rate, step = (1e6, STEP // 16) if crawl else (self.server.profile.per_connection, STEP)
        began, offset = time.monotonic(), start
        if self.server.profile.uncached:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        while offset < end:
            size = min(step, end - offset)
            due = began + (offset + size - start) / rate if rate else 0.0
            time.sleep(max(0.0, max(due, self.server.reserve_link(size)) - time.monotonic()))
            if self.server.profile.tls:
                self.connection.sendall(data := os.pread(file.fileno(), size, offset))
                sent = len(data)
            elif self.server.profile.uncached:
                skip = offset % SECTOR
                sent = min(size, os.preadv(file.fileno(), [self.buffer], offset - skip) - skip)
                self.connection.sendall(self.buffer[skip : skip + sent])
            else:
                sent = self.connection.sendfile(file, offset, size)
            if not sent:
                self.close_connection = True
                return
            offset += sent
            self.server.count("bytes", sent)


@contextlib.contextmanager
def serving(root: Path, profile: str, seed: int = 0) -> Iterator[str]:
    """Runs the store in a process of its own, and yields its URL. A number as `profile` is `s3` on a link that slow."""
    with subprocess.Popen(
        [sys.executable, __file__, root, profile, str(seed)], stdout=subprocess.PIPE, text=True
    ) as store:
        try:
            assert store.stdout
            yield (url := store.stdout.readline().strip())
            authority_of(url).unlink(missing_ok=True)
            shutil.rmtree(parts_of(root, url), ignore_errors=True)
        finally:
            store.kill()


def stats(url: str) -> Counter[str]:
    return Counter(json.loads(_get(url, "_stats")))


def join(url: str) -> None:
    """Makes the files that were uploaded in parts readable on the disk."""
    _get(url, "_join")


def _get(url: str, path: str) -> bytes:
    trust = ssl.create_default_context(cafile=authority_of(url)) if url.startswith("https:") else None
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust))
    with opener.open(f"{url}/{path}") as reply:
        return bytes(reply.read())


if __name__ == "__main__":
    root, profile, seed = sys.argv[1:]
    server = Store(Path(root), PROFILES.get(profile) or replace(S3, link=float(profile)), int(seed))
    print(server.url, flush=True)
    server.serve_forever()
