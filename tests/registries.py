"""Debian's docker-registry, a proxy before it that can misbehave, and artifacts packed as other tools pack them."""

import base64
import contextlib
import gzip
import hashlib
import http.client
import io
import itertools
import json
import shutil
import subprocess
import tarfile
from urllib.parse import parse_qsl, urlsplit

import pytest
from servers import Reply, Server, free_port, json_reply, program, ranged, redirect
from support import eventually

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
IMAGE_LAYER = "application/vnd.oci.image.layer.v1.tar"
_NAMES = (f"models/m{number}" for number in itertools.count())


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def contents(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": target}


def tar(entries, form=tarfile.PAX_FORMAT):
    """`entries` has, by name, a file's bytes or the fields of another entry's header."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=form) as archive:
        for name, entry in entries.items():
            info = tarfile.TarInfo(name)
            for field, value in ({"size": len(entry)} if isinstance(entry, bytes) else entry).items():
                setattr(info, field, value)
            archive.addfile(info, io.BytesIO(entry) if isinstance(entry, bytes) else None)
    return out.getvalue()


def tgz(entries):
    return gzip.compress(tar(entries), 1, mtime=0)


def oras(*words, **options):
    words = [program("oras", "conda-forge's oras"), *map(str, words)]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask(port, method, target, body=b"", headers=()):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, target, body, dict(headers))
        response = connection.getresponse()
        return Reply(response.status, response.read(), dict(response.headers))


@contextlib.contextmanager
def docker_registry(folder, **settings):
    """Runs a registry that keeps its blobs in `folder`, and yields its port."""

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with contextlib.suppress(OSError):
            return ask(port, "GET", "/v2/")

    binary, port = program("docker-registry", "Debian's docker-registry"), free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": f"127.0.0.1:{port}", "relativeurls": True},
    }
    (folder / "config.yml").write_text(json.dumps(config | settings))
    words = [binary, "serve", folder / "config.yml"]
    with (folder / "log").open("w") as log, subprocess.Popen(words, env={}, stdout=log, stderr=log) as process:
        try:
            eventually(is_up)
            yield port
        finally:
            process.kill()


class Registry(Server):
    """Passes requests on to the real registry, in which it has a repository of its own."""

    def __init__(self, upstream, folder, certificate=None):
        self.upstream, self.folder, self.name = upstream, folder, next(_NAMES)
        self.refuse = lambda request: None
        super().__init__(certificate)
        self.host = f"127.0.0.1:{self.port}"
        self.repository = f"oci://{self.host}/{self.name}"
        self.direct = f"127.0.0.1:{upstream}/{self.name}"

    def answer(self, request):
        return self.refuse(request) or ask(
            self.upstream, request.method, request.target, request.body, request.headers.items()
        )

    def layer(self, media_type, data, annotations=None):
        """Uploads a blob, and returns its descriptor."""
        place = ask(self.upstream, "POST", f"/v2/{self.name}/blobs/uploads/").headers["Location"]
        assert ask(self.upstream, "PUT", f"{place}&digest={digest(data)}", data).status == 201
        described = {"mediaType": media_type, "digest": digest(data), "size": len(data)}
        return described | ({"annotations": annotations} if annotations else {})

    def put(self, tag, manifest):
        """Uploads a manifest or an index, and returns its descriptor."""
        text, kind = json.dumps({"schemaVersion": 2, **manifest}).encode(), manifest["mediaType"]
        reply = ask(self.upstream, "PUT", f"/v2/{self.name}/manifests/{tag}", text, {"Content-Type": kind})
        assert reply.status == 201, reply.body
        return {"mediaType": kind, "digest": digest(text), "size": len(text)}

    def artifact(self, layers, config="application/vnd.cncf.model.config.v1+json", tag="v1", kind=OCI_MANIFEST):
        """Returns its URL, and leaves its descriptor in `last`."""
        self.last = self.put(tag, {"mediaType": kind, "config": self.layer(config, b"{}"), "layers": layers})
        return f"{self.repository}:{tag}"

    def modelpack(self, files, form="raw", tag="v1"):
        pack = {"raw": lambda files: next(iter(files.values())), "tar": tar, "tar+gzip": tgz}[form]
        kind = f"application/vnd.cncf.model.weight.v1.{form}"
        layers = [
            self.layer(kind, pack({name: data}), {"org.cncf.model.filepath": name}) for name, data in files.items()
        ]
        return self.artifact(layers, tag=tag)

    def modelkit(self, archive, form="tar"):
        layer = self.layer(f"application/vnd.kitops.modelkit.model.v1.{form}", archive)
        return self.artifact([layer], "application/vnd.kitops.modelkit.config.v1+json")

    def image(self, *layers, tag="v1"):
        layers = [self.layer(IMAGE_LAYER + "+gzip", tgz(entries)) for entries in layers]
        return self.artifact(layers, "application/vnd.oci.image.config.v1+json", tag)

    def stored(self, layer_digest):
        """The file in which the registry keeps a blob."""
        hash = layer_digest.removeprefix("sha256:")
        return self.folder / "data/docker/registry/v2/blobs/sha256" / hash[:2] / hash / "data"

    def manifest(self, tag="v1"):
        reply = ask(self.upstream, "GET", f"/v2/{self.name}/manifests/{tag}", headers={"Accept": OCI_MANIFEST})
        return json.loads(reply.body) if reply.status == 200 else None

    def require(self, challenge, accepts):
        refusal = json_reply({"errors": [{"code": "UNAUTHORIZED"}]}, 401, {"WWW-Authenticate": challenge})
        self.refuse = lambda request: None if accepts(request.headers.get("Authorization", ""), request) else refusal


def is_blob(request):
    return request.method == "GET" and "/blobs/sha256:" in request.path


def basic(user, password):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


class TokenService(Server):
    """Guards a registry. It knows one identity token, and the users `reader` and `writer` with PASSWORD."""

    PASSWORD, IDENTITY = "pass:w0rd-secret", "identity-secret"

    def __init__(self, registry, public=False):
        self.public, self.valid, self.lifetime, self._serial = public, {}, 300, itertools.count()
        self.scope = f"repository:{registry.name}:pull"
        super().__init__()
        registry.require(f'Bearer realm="{self.url}/token",service="the registry",scope="{self.scope}"', self.accepts)

    def accepts(self, authorization, request):
        may_push = self.valid.get(authorization.removeprefix("Bearer "))
        return may_push or (may_push is not None and request.method in ("GET", "HEAD"))

    def answer(self, request):
        fields = parse_qsl(request.body.decode() or urlsplit(request.target).query)
        assert ("service", "the registry") in fields and ("scope", self.scope) in fields
        users = {f"Basic {basic(user, self.PASSWORD)}": user for user in ("reader", "writer")}
        user = users.get(request.headers.get("Authorization"))
        if not (user or self.public or ("refresh_token", self.IDENTITY) in fields):
            return json_reply({"details": f"no such user: {request.headers.get('Authorization')}"}, 401)
        token = f"token-secret-{next(self._serial)}"
        self.valid[token] = user == "writer" and ("scope", f"{self.scope},push") in fields
        return json_reply({"access_token" if request.body else "token": token, "expires_in": self.lifetime})


class BlobHost(Server):
    """Where a registry redirects its blobs to. A link is good until `signature` changes, and not for HEAD."""

    def __init__(self, registry):
        self.registry, self.signature = registry, "signed-secret-1"
        super().__init__()

        def send_here(request, reply):
            target = f"{self.url}/{request.path.rpartition('/')[2]}?signature={self.signature}"
            return redirect(target, 307) if reply.status < 300 else None

        registry.hook(send_here, when=lambda request: "/blobs/sha256:" in request.path)

    def answer(self, request):
        if request.method != "GET" or request.query["signature"] != self.signature:
            return Reply(403)
        data = self.registry.stored(request.path[1:]).read_bytes()
        return ranged(request, len(data), lambda start, stop: data[start:stop], {})


@pytest.fixture(scope="session")
def registry_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with docker_registry(folder) as port:
        yield port, folder
    shutil.rmtree(folder)


@pytest.fixture
def registry(registry_process, serve):
    """An empty repository in a real registry."""
    return serve(Registry(*registry_process))
