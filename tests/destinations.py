"""Places to write a model to, seen through their makers' clients, and a relay that can get in a writer's way.

conftest.py loads this as a plugin, for its fixtures.
"""

import contextlib
import hashlib
import http.client
import json
import os
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

import clouds
import numpy as np
import pytest
from safetensors.numpy import save_file
from servers import Reply, Server

RECORD, JOURNAL = "weightlift.json", ".weightlift-push.json"
OWN_FILES = {RECORD, JOURNAL, "SHA256SUMS"}


def make_model(folder, seed=0, shards=2, size=1100_000, **small_files):
    """Shards of the default size are just large enough to be uploaded in parts. Returns the tensors."""
    folder.mkdir(parents=True)
    tensors, index = {}, {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        part = {f"layers.{shard}": np.frombuffer(np.random.default_rng([seed, shard]).bytes(size), np.uint8)}
        save_file(part, folder / name)
        tensors, index = tensors | part, index | dict.fromkeys(part, name)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    for name, text in {"config.json": "{}", "tokenizer.json": f"[{seed}]", **small_files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return tensors


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def digests(files):
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


@dataclass
class Place:
    url: str
    files: Callable[[], dict[str, bytes]]
    put: Callable[[str, bytes], object]
    open_uploads: Callable[[], list] = list
    variable: str = ""
    """The one that names its server."""

    def model(self):
        """The hashes of its files, less weightlift's own."""
        return {name: digest for name, digest in digests(self.files()).items() if name not in OWN_FILES}

    def assert_holds(self, folder, others=None):
        """It has the folder's files, the others, a list of the former's hashes, and no part of an upload."""
        expected = digests(files_in(folder))
        assert self.model() == expected | digests(others or {})
        listed = dict(reversed(line.split("  ")) for line in self.files()["SHA256SUMS"].decode().splitlines())
        assert listed == expected
        assert self.open_uploads() == []


@pytest.fixture
def local(tmp_path):
    def put(name, data):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)

    folder = tmp_path / "out/a model"
    return Place(str(folder), lambda: files_in(folder), put)


def uploads_to(client, bucket, key):
    """The open uploads. MinIO also lists an aborted one, which nobody can abort again, if a part came in very late."""
    for upload in client.list_multipart_uploads(Bucket=bucket, Prefix=key).get("Uploads", []):
        with contextlib.suppress(client.exceptions.NoSuchUpload):
            client.list_parts(Bucket=bucket, Key=key, UploadId=upload["UploadId"])
            yield upload


@pytest.fixture
def s3(minio):
    def files():
        keys = [found["Key"] for found in client.list_objects_v2(Bucket=bucket).get("Contents", [])]
        return {key.removeprefix(prefix): client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def open_uploads():
        # MinIO lists uploads only by their whole key.
        names = [f"model-{n:05}-of-{of:05}.safetensors" for of in (2, 3) for n in range(1, of + 1)]
        return [prefix + name for name in names for _ in uploads_to(client, bucket, prefix + name)]

    def put(name, data):
        client.put_object(Bucket=bucket, Key=prefix + name, Body=data)

    client, bucket, prefix = minio.client(), uuid.uuid4().hex, "a model+é/"
    client.create_bucket(Bucket=bucket)
    return Place(f"s3://{bucket}/{prefix}", files, put, open_uploads, "AWS_ENDPOINT_URL")


@pytest.fixture
def gcs(monkeypatch, tmp_path, serve):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    def files():
        # A listed blob would be fetched through the relay that wrote it.
        names = [blob.name for blob in bucket.list_blobs()]
        return {name.removeprefix("m/"): bucket.blob(name).download_as_bytes() for name in names}

    def put(name, data):
        bucket.blob(f"m/{name}").upload_from_string(data)

    (tmp_path / "empty").mkdir()
    with clouds.gcs(monkeypatch, tmp_path / "empty", "models"):
        bucket = Client("test", AnonymousCredentials()).bucket("models")
        place = Place("gs://models/m", files, put, variable="STORAGE_EMULATOR_HOST")
        # The emulator serves one connection at a time, so an idle one in a client's pool would stop it.
        monkeypatch.setenv(place.variable, serve(Relay(place, threading.Lock())).url)
        yield place


@pytest.fixture
def azure(monkeypatch, tmp_path):
    from azure.storage.blob import ContainerClient

    def files():
        names = client.list_blob_names()
        return {name.removeprefix("a model/"): client.download_blob(name).readall() for name in names}

    def put(name, data):
        client.upload_blob(f"a model/{name}", data, overwrite=True)

    (tmp_path / "empty").mkdir()
    with clouds.azure(monkeypatch, tmp_path / "empty", "ours", "models") as sas:
        variable = "AZURE_STORAGE_SERVICE_ENDPOINT"
        key = {"account_name": "ours", "account_key": os.environ["AZURE_STORAGE_ACCOUNT_KEY"]}
        client = ContainerClient(os.environ[variable], "models", key)
        place = Place("az://models/a model", files, put, variable=variable)
        place.read_only_sas = sas
        yield place


@pytest.fixture(params=["local", "s3", "gcs", "azure"])
def place(request):
    return request.getfixturevalue(request.param)


class Relay(Server):
    """Passes requests on to a place's real server. A writer that is given `environment` goes through it.

    `before(request)` may wait, edit the request, or return a reply to give in place of passing it on.
    """

    def __init__(self, place, turn=None):
        self._turn = turn or contextlib.nullcontext()
        self._real = urlsplit(os.environ[place.variable])
        self.before = lambda request: None
        super().__init__()
        self.environment = {place.variable: self.url + self._real.path}

    def answer(self, request):
        if len(request.body) < int(request.headers.get("Content-Length", 0)):
            return Reply(400)
        if reply := self.before(request):
            return reply
        with self._turn, contextlib.closing(http.client.HTTPConnection(self._real.netloc)) as connection:
            connection.request(request.method, request.target, request.body or None, dict(request.headers))
            reply = connection.getresponse()
            dropped = ("content-length", "transfer-encoding", "connection", "server", "date")
            headers = {name: value for name, value in reply.getheaders() if name.lower() not in dropped}
            return Reply(reply.status, reply.read(), headers)

    def changes(self):
        return [request for request in self.log if request.method not in ("GET", "HEAD")]


def is_part(request):
    return "partNumber" in request.query or "blockid" in request.query or request.query.get("uploadType") == "media"


def is_completion(request):
    is_s3 = request.method == "POST" and "uploadId" in request.query
    return is_s3 or request.query.get("comp") == "blocklist" or request.path.endswith("/compose")


def start_push(source, destination, *flags, environment=None):
    words = [sys.executable, "-m", "weightlift", "push", "--json", *map(str, (source, destination, *flags))]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, env=os.environ | (environment or {}), text=True, **pipes)


def outcome(process):
    """What a push printed: its result, or {"error": ...}."""
    out, err = process.communicate(timeout=120)
    assert out, err
    return json.loads(out)


def push(*arguments, **options):
    result = outcome(start_push(*arguments, **options))
    assert "error" not in result, result
    return result


def refused(code, *arguments, **options):
    """The message and the hint of a push that must fail."""
    error = outcome(start_push(*arguments, **options)).get("error")
    assert error and error["code"] == code, error
    return f"{error['message']}\n{error['hint']}"


def uploaded(result):
    return {file["name"] for file in result["files"] if not file["kept"]}
