"""Models in a registry, as each tool packs them."""

import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import gguf
import numpy
import pytest
import torch
from registries import (
    DOCKER_MANIFEST,
    IMAGE_LAYER,
    OCI_INDEX,
    contents,
    digest,
    is_blob,
    link,
    oras,
    tar,
    tgz,
)
from safetensors.torch import save, save_file
from servers import Reply, save_model
from support import assert_same, command, fails, noise, raw

import weightlift

FORMS = ["raw", "tar", "tar+gzip"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "llama"


@pytest.fixture
def tensors(folder):
    tensors = save_model(folder)
    (folder / "config.json").write_text("{}")
    return tensors


def flip(marker):
    """A hook that damages the bytes of `marker` wherever a reply has them."""

    def change(request, reply):
        reply.body = reply.body.replace(marker, bytes([marker[0] ^ 1]) + marker[1:])

    return change


def write_gguf(path, name):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor(name, numpy.arange(64, dtype="float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


def zstd_frames(data):
    """Frames of stored blocks, with a skippable frame after each, as in a layer that is made to be seekable."""
    for start in range(0, len(data), 100_000):
        piece = data[start : start + 100_000]
        yield b"\x28\xb5\x2f\xfd\x00\x38" + (len(piece) << 3 | 1).to_bytes(3, "little") + piece
        yield b"\x50\x2a\x4d\x18\x03\0\0\0abc"


@pytest.mark.parametrize("form", FORMS)
def test_every_command_reads_a_modelpack(registry, folder, tensors, form, tmp_path):
    url = registry.modelpack(contents(folder), form)
    assert_same(weightlift.load(url), tensors)
    assert_same(dict(weightlift.stream(url)), tensors)
    assert "layers.1.2" in command("inspect", url, "--json", check=True).stdout
    assert "the registry" in command("check", url, check=True).stdout
    assert "6 tensors" in command("doctor", url).stdout
    command("pull", url, tmp_path / "pulled", check=True)
    assert contents(folder).items() <= {it.name: it.read_bytes() for it in (tmp_path / "pulled").glob("*.*")}.items()


@pytest.mark.parametrize("packed", ["files", "folder"])
def test_what_oras_pushes_loads(registry, folder, tensors, packed):
    names = [f"llama/{name}" for name in contents(folder)] if packed == "files" else ["llama"]
    oras("push", "--plain-http", f"{registry.direct}:latest", *names, cwd=folder.parent)
    assert_same(weightlift.load(registry.repository), tensors)
    assert_same(weightlift.load(registry.repository, subfolder="llama"), tensors)
    assert len(weightlift.load(f"{registry.repository}:latest/model-00001-of-00002.safetensors")) == 3


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_a_modelkit_with_long_names_loads_and_its_dataset_is_not_read(registry, folder, tensors, form):
    archive = tar({"./": {"type": tarfile.DIRTYPE}, **contents(folder, "./" + "long" * 30 + "/")}, form)
    dataset = registry.layer("application/vnd.kitops.modelkit.dataset.v1.tar+gzip", b"not even gzip")
    url = registry.artifact([registry.layer("application/vnd.kitops.modelkit.model.v1.tar", archive), dataset])
    assert_same(weightlift.load(url), tensors)


def test_layers_of_many_zstd_frames_or_gzip_members_load(registry, folder, tensors):
    archive = tar(contents(folder))
    assert_same(weightlift.load(registry.modelkit(b"".join(zstd_frames(archive)), "tar+zstd")), tensors)
    members = gzip.compress(archive[:1000]) + gzip.compress(archive[1000:])
    assert_same(weightlift.load(registry.modelkit(members, "tar+gzip")), tensors)


def test_a_layer_from_the_zstd_program_loads(registry, folder, tensors):
    if not shutil.which("zstd"):
        pytest.skip("`zstd` is not on PATH")
    layer = subprocess.run(["zstd", "-c"], input=tar(contents(folder)), capture_output=True, check=True).stdout
    assert_same(weightlift.load(registry.modelkit(layer, "tar+zstd")), tensors)


def test_docker_model_runners_shards_are_named_by_their_order(registry, folder, tensors, tmp_path):
    files = contents(folder)
    shards = [files.pop(name) for name in list(files) if name.endswith(".safetensors")]
    layers = [registry.layer("application/vnd.docker.ai.safetensors", shard) for shard in shards]
    layers.append(registry.layer("application/vnd.docker.ai.vllm.config.tar", tar(files)))
    url = registry.artifact(layers, "application/vnd.docker.ai.model.config.v0.1+json")
    assert_same(weightlift.load(url), tensors)


@pytest.mark.parametrize(
    ("types", "options"),
    [
        ([f"docker.ai.{it}" for it in ("gguf.v3", "mmproj", "gguf.v3.lora", "license")], {}),
        (
            [f"ollama.image.{it}" for it in ("model", "projector", "adapter", "template")],
            {"config": "application/vnd.docker.container.image.v1+json", "kind": DOCKER_MANIFEST},
        ),
    ],
    ids=["Docker", "Ollama"],
)
def test_a_nameless_gguf_is_told_from_its_projector_and_adapter(registry, tmp_path, types, options):
    blobs = [*(write_gguf(tmp_path / "made", name) for name in ("own", "vision", "lora")), b"text"]
    layers = [registry.layer(f"application/vnd.{kind}", blob) for kind, blob in zip(types, blobs, strict=True)]
    url = registry.artifact(layers, **options)
    assert_same(weightlift.load(url), {"own": torch.arange(64.0)})
    assert list(weightlift.load(f"{url}/adapter.lora")) == ["lora"]
    command("pull", url, tmp_path / "pulled", check=True)
    assert [(tmp_path / "pulled" / name).read_bytes() for name in ("model.gguf", "mmproj.gguf")] == blobs[:2]


def test_a_modelcar_is_found_behind_an_index_and_its_layers_are_stacked(registry, folder, tensors):
    stale = save({"stale": torch.ones(1)})
    files = contents(folder, "/models/")
    registry.image(
        {"bin/sh": b"#", "etc/model.safetensors": stale, "lib": link("/usr/lib"), "models/old.gguf": stale},
        {"models/model.safetensors": stale, "models/.wh..wh..opq": b"", "models/config.json": b"not JSON"},
        {**files, "models/.wh.model.safetensors": b"", "models/.wh.config.json": b""},
    )
    image = registry.last
    registry.artifact([registry.layer("application/vnd.in-toto+json", b"{}")], tag="attestation")
    platforms = [(registry.last, "unknown", "unknown"), (image, "linux", "s390x")]
    manifests = [{**it, "platform": {"os": system, "architecture": chip}} for it, system, chip in platforms]
    registry.put("multi", {"mediaType": OCI_INDEX, "manifests": manifests})
    with weightlift.open(f"{registry.repository}:multi") as checkpoint:
        assert {file.name for file in checkpoint.files} <= set(contents(folder))
        assert_same(checkpoint.load(), tensors)


def test_an_image_without_a_model_says_so(registry):
    with fails("no_weights", "no folder /models"):
        weightlift.load(registry.image({"models/model.safetensors": b""}, {".wh.models": b""}))


def test_links_are_followed_inside_the_model(registry):
    tensors = {"a": noise(8)}
    entries = {
        "models/blobs/1": save(tensors),
        "models/blobs/2": link("models/blobs/1", tarfile.LNKTYPE),
        "models/store": link("/models/blobs"),
        "models/snapshots/main/model.safetensors": link("../../store/2"),
    }
    assert_same(weightlift.load(registry.image(entries)), tensors)


@pytest.mark.parametrize("pack", [tar, tgz])
@pytest.mark.parametrize("kind", ["absolute", "relative", "circular", "hard", "pipe"])
def test_a_link_never_leads_to_a_file_of_this_machine(registry, tmp_path, pack, kind):
    save_file({"private": torch.ones(1)}, private := tmp_path / "private.safetensors")
    entry = {
        "absolute": link(str(private)),
        "relative": link("../" * 20 + str(private)),
        "circular": link("model.safetensors"),
        "hard": link(str(private)[1:], tarfile.LNKTYPE),
        "pipe": {"type": tarfile.FIFOTYPE},
    }[kind]
    url = registry.modelkit(pack({"model.safetensors": entry}), "tar" if pack is tar else "tar+gzip")
    with fails("not_a_checkpoint", "model.safetensors is a " + ("pipe" if kind == "pipe" else "link to")):
        weightlift.load(url)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["../escaped.json", "a/../../escaped.json", "{}/escaped.json"])
def test_a_name_that_leaves_its_folder_is_refused(registry, folder, tensors, tmp_path, form, name):
    url = registry.modelpack({**contents(folder), name.format(tmp_path): b"{}"}, form)
    done = command("pull", url, tmp_path / "pulled", "--cache-dir", tmp_path / "cache")
    assert done.returncode and "escaped.json`, which is outside its folder" in done.stderr
    assert not list(tmp_path.rglob("escaped.json")) and not (tmp_path / "pulled").exists()


@pytest.mark.parametrize(
    ("fields", "text"),
    [({"size": 1 << 50}, "expands to more than"), ({"size": 200 << 20, "type": b"x"}, "a header of 200.0 MiB")],
)
@pytest.mark.parametrize("name", ["models/model.safetensors", "unwanted"])
def test_a_layer_that_expands_without_end_is_refused(registry, tmp_path, fields, text, name):
    header = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(header, field, value)
    bomb = gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(bytes(10 << 20)) * 200
    url = registry.artifact([registry.layer(IMAGE_LAYER + "+gzip", bomb)], "application/vnd.oci.image.config.v1+json")
    with fails("too_large", text):
        weightlift.load(url, cache_dir=tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1 << 20


def test_many_layers_may_expand_no_more_than_one(registry):
    def layer(number):
        header = tarfile.TarInfo(f"models/{number}.bin")
        header.size = 30 << 20
        return registry.layer(IMAGE_LAYER + "+gzip", gzip.compress(header.tobuf()) + zeros)

    zeros = gzip.compress(bytes(30 << 20))
    url = registry.artifact([layer(number) for number in range(40)], "application/vnd.oci.image.config.v1+json")
    registry.reset()
    with fails("too_large", "expands to more than"):
        weightlift.load(url)
    assert len({request.path for request in registry.log if is_blob(request)}) < 20


@pytest.mark.parametrize(
    ("form", "damage"),
    [
        ("tar", lambda data: data[:100_000]),
        ("tar", lambda data: data[::-1].lstrip(b"\0")),
        ("tar+gzip", lambda data: gzip.compress(data)[:100_000]),
        ("tar+gzip", lambda data: gzip.compress(data[:100_000])),
        ("tar+zstd", lambda data: data),
    ],
)
def test_a_layer_that_is_no_whole_archive_is_corrupt(registry, folder, tensors, form, damage):
    with fails("corrupt", "is damaged"):
        weightlift.load(registry.modelkit(damage(tar(contents(folder))), form))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("form", ["raw", "tar", "one tar", "stored gzip"])
def test_a_wrong_byte_fails_by_default_and_is_not_kept(registry, folder, tensors, form, cached, tmp_path):
    files = contents(folder)
    url = {
        "one tar": lambda: registry.modelkit(tar(files)),
        "stored gzip": lambda: registry.modelkit(gzip.compress(tar(files), 0), "tar+gzip"),
    }.get(form, lambda: registry.modelpack(files, form))()
    options = {"cache_dir": tmp_path / "cache"} if cached else {}
    damaging = [True]
    registry.hook(flip(files["model-00002-of-00002.safetensors"][-40:-24]), when=lambda request: damaging)
    with fails("corrupt", "does not match its hash", "the registry says"):
        weightlift.load(url, **options)
    for words in (["check", url], ["pull", url, tmp_path / "pulled"]):
        assert "error[corrupt]" in command(*words).stderr
    if form != "stored gzip":
        assert weightlift.load(url, verify=False).keys() == tensors.keys()
    damaging.clear()
    assert_same(weightlift.load(url, **options), tensors)


def test_a_manifest_must_match_its_digest(registry, folder, tensors):
    url = registry.modelpack(contents(folder))
    pinned = f"{registry.repository}@{registry.last['digest']}"
    assert_same(weightlift.load(pinned), tensors)
    registry.hook(flip(b"config.json"), when=lambda request: "/manifests/" in request.path)
    with fails("corrupt", "does not match its digest"):
        weightlift.load(url)
    registry.hook(lambda request, reply: reply.headers.update({"Docker-Content-Digest": digest(reply.body)}))
    with fails("corrupt", registry.last["digest"]):
        weightlift.load(pinned)


@pytest.mark.parametrize("form", FORMS)
def test_an_open_checkpoint_keeps_its_version_when_the_tag_moves(registry, folder, tensors, form):
    url = registry.modelpack(contents(folder), form)
    with weightlift.open(url) as checkpoint:
        newer = save_model(folder, seed=1)
        (folder / "SHA256SUMS").write_text(
            "".join(f"{digest(data)[7:]}  {name}\n" for name, data in contents(folder).items())
        )
        registry.modelpack(contents(folder), form)
        assert_same(checkpoint.load(), tensors)
        if (child := os.fork()) == 0:
            try:
                os._exit(
                    checkpoint.load(verify=True, framework="numpy")["layers.0.0"].tobytes()
                    != tensors["layers.0.0"].numpy().tobytes()
                )
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert_same(weightlift.load(url), newer)


@pytest.mark.parametrize("form", ["raw", "tar"])
def test_only_the_wanted_ranges_are_fetched_and_only_once(registry, form):
    tensors = {"large": noise(4 << 20), "small": noise(100, seed=1)}
    url = registry.modelpack({"model.safetensors": save(tensors)}, form)
    assert_same(weightlift.load(url, select="small"), {"small": tensors["small"]})
    assert registry.bytes_sent < 2 << 20
    registry.reset()
    assert_same(weightlift.load(url), tensors)
    assert sum(len(it.range) for it in registry.log if is_blob(it)) < 28 << 20


@pytest.mark.parametrize("form", FORMS)
def test_the_cache_fetches_each_layer_once_for_all_tags_and_processes(registry, form, tmp_path):
    tensors = {"a": noise(5 << 20)}
    first, second = (registry.modelpack({"model.safetensors": save(tensors)}, form, tag) for tag in ("v1", "v2"))
    words = [sys.executable, "-m", "weightlift", "cache", "fill", first, "--cache-dir", tmp_path]
    assert [fill.wait() for fill in [subprocess.Popen(words) for _ in range(2)]] == [0, 0]
    assert 20 << 20 <= sum(registry.asked()) < 22 << 20
    registry.reset()
    assert_same(weightlift.load(second, cache_dir=tmp_path), tensors)
    assert registry.bytes_sent < 1 << 20
    assert first in command("cache", "list", "--cache-dir", tmp_path, check=True).stdout
    command("cache", "prune", first, "--cache-dir", tmp_path, check=True)
    assert all(path.stat().st_size < 1 << 20 for path in tmp_path.rglob("*") if path.is_file())


def test_an_unpacked_file_that_was_damaged_is_unpacked_again(registry, folder, tensors, tmp_path):
    url = registry.image(contents(folder, "models/"))
    weightlift.load(url, cache_dir=tmp_path / "cache")
    largest = max((tmp_path / "cache").rglob("layer/*"), key=lambda path: path.stat().st_size)
    last = max(tensors, key=lambda name: largest.read_bytes().find(raw(tensors[name]).numpy().tobytes()))
    damaged = largest.read_bytes()[:-8] + b"damaged!"
    largest.write_bytes(damaged)
    assert_same(weightlift.load(url, select=last, cache_dir=tmp_path / "cache"), {last: tensors[last]})

    # Damage that leaves the file's date as it was is found by its hash.
    before = largest.stat()
    largest.write_bytes(damaged)
    os.utime(largest, ns=(before.st_atime_ns, before.st_mtime_ns))
    with fails("corrupt"):
        weightlift.load(url, cache_dir=tmp_path / "cache")
    assert_same(weightlift.load(url, cache_dir=tmp_path / "cache"), tensors)


def test_without_a_cache_nothing_is_left_of_a_compressed_layer(registry, folder, tensors, tmp_path, monkeypatch):
    url = registry.image(contents(folder, "models/"))
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path / "tmp"))
    with fails("io", "cannot unpack a compressed layer", "cache_dir"):
        weightlift.load(url)
    temporary.mkdir()
    with weightlift.open(url) as checkpoint:
        assert not list(temporary.iterdir())
        assert_same(checkpoint.load(), tensors)


@pytest.mark.parametrize("form", FORMS)
def test_faults_are_retried_and_stalls_are_hedged(registry, folder, tensors, form):
    url = registry.modelpack(contents(folder), form)
    registry.fail(503, times=2)
    registry.cut(when=is_blob, times=3)
    registry.stall(when=lambda request: is_blob(request) and len(request.range) > 200_000, times=1)
    with weightlift.open(url, timeout=12) as checkpoint:
        assert_same(checkpoint.load(), tensors)
        assert checkpoint.report.retries and checkpoint.report.hedges


@pytest.mark.parametrize("form", FORMS)
def test_a_registry_that_ignores_ranges_works(registry, folder, tensors, form):
    url = registry.modelpack(contents(folder), form)
    registry.hook(lambda request, _: Reply(200, registry.stored(request.path[-64:]).read_bytes()), when=is_blob)
    assert_same(weightlift.load(url), tensors)


def test_what_is_absent_or_no_registry_is_named(registry, folder, tensors, deaf_url):
    url = registry.modelpack(contents(folder))
    with fails("not_found", f"{registry.repository}:v2 does not exist", "MANIFEST_UNKNOWN"):
        weightlift.load(f"{registry.repository}:v2")
    with fails("not_found", f"{url}/unet"):
        weightlift.load(url, subfolder="unet")
    with fails("unavailable", "cannot connect"):
        weightlift.load(deaf_url.replace("http", "oci") + "/model")
    replies = [
        Reply(200, json.dumps({"layers": [{"digest": "sha256:../../x", "size": 1}]}).encode()),
        Reply(200, b"<p>"),
    ]
    registry.hook(lambda request, reply: replies[-1])
    with fails("io", "did not answer with an OCI manifest"):
        weightlift.load(url)
    replies.pop()
    with fails("unsupported", "is not a SHA-256 digest"):
        weightlift.load(url)


@pytest.mark.parametrize("value", ["a\nb", "ab\n", "\n\n"])
def test_an_attribute_with_a_newline_hides_no_later_one(registry, value):
    tensors = {"w": noise(4)}
    name, data = f"models/{'long' * 30}.safetensors", save(tensors)
    info = tarfile.TarInfo(name)
    info.size, info.pax_headers = len(data), {"SCHILY.xattr.user.note": value, "path": name}
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        archive.addfile(info, io.BytesIO(data))
    layer = registry.layer(IMAGE_LAYER, out.getvalue())
    assert_same(weightlift.load(registry.artifact([layer], "application/vnd.oci.image.config.v1+json")), tensors)
