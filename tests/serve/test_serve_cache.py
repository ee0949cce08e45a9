"""The manager's folders in the node cache: one copy of each model, checked, bounded and leased."""

import json
import os
import stat
import sys
from pathlib import Path

import pytest
from big import MIB, assert_equal, du, flip, is_data, on_small_disk, save_big, write_sums
from safetensors.numpy import load_file
from serve.managed import Manager, finish
from support import command, eventually


def gguf(manager, name, mebibytes=10):
    return manager.write_gguf(manager.folder / f"bucket/{name}.gguf", size=mebibytes * MIB)


def from_bucket(*names):
    return {name: {"source": f"s3://bucket/{name}.gguf"} for name in names}


def start(manager, name):
    """Returns the file that llama.cpp was given."""
    assert (reply := manager.act(name, "load")).status == 200, reply.text
    args = manager.events("start")[-1]["args"]
    return Path(args[args.index("--model") + 1])


def stop(manager, name, cache):
    assert manager.act(name, "unload").status == 200
    eventually(lambda: not listed(cache).get(f"s3://bucket/{name}.gguf", {}).get("in_use"))


def listed(cache):
    usage = json.loads(command("cache", "list", "--cache-dir", cache, "--json", check=True).stdout)
    return {model["name"]: model for model in usage["models"]}


def test_a_model_is_fetched_once_and_stored_once_whoever_takes_it(manager, bucket, cache):
    source = gguf(manager, "a")
    command("cache", "fill", "s3://bucket/a.gguf", "--cache-dir", cache, check=True)
    bucket.reset()
    manager.serve(from_bucket("a"))
    given = start(manager, "a")
    assert given.name == "a.gguf" and given.read_bytes() == source.read_bytes()
    command("load", "s3://bucket/a.gguf", "--cache-dir", cache, check=True)
    assert not any(map(is_data, bucket.log))
    assert du(cache) < 11 * MIB and list(listed(cache)) == ["s3://bucket/a.gguf"]


@pytest.mark.parametrize("has_hash", [False, True])
@pytest.mark.parametrize(
    "damage",
    [
        lambda given: flip(given, 9 * MIB),
        lambda given: flip(given, 5),
        lambda given: os.truncate(given, 9 * MIB),
        lambda given: os.truncate(given, 11 * MIB),
        lambda given: given.resolve().unlink(),
        lambda given: (given.unlink(), given.write_text("another file")),
    ],
    ids=["a bit", "the header", "cut short", "longer", "removed", "the link"],
)
def test_damage_is_repaired_before_an_engine_starts(manager, bucket, cache, damage, has_hash):
    source = gguf(manager, "a")
    if has_hash:
        write_sums(source.parent)
    manager.serve(from_bucket("a"))
    given = start(manager, "a")
    stop(manager, "a", cache)
    damage(given)
    assert start(manager, "a").read_bytes() == source.read_bytes()


def test_a_repair_fetches_only_the_bad_block_and_is_logged(manager, bucket, cache):
    gguf(manager, "a")
    manager.serve(from_bucket("a"))
    flip(start(manager, "a"), 9 * MIB)
    stop(manager, "a", cache)
    bucket.reset()
    start(manager, "a")
    assert {request.range.start for request in bucket.log if is_data(request)} == {8 * MIB}
    assert "is fetched again" in manager.log


def test_weights_that_fail_their_hash_reach_no_engine(manager, bucket):
    source = gguf(manager, "a")
    write_sums(source.parent)
    flip(source, 9 * MIB)
    manager.serve(from_bucket("a"))
    manager.chat("a").error(503, "corrupt", "SHA256SUMS")
    assert manager.events("start") == []


@pytest.mark.parametrize("is_local", [False, True])
def test_weights_that_fail_their_block_manifest_reach_no_engine(manager, bucket, is_local):
    folder = manager.folder / "bucket/model"
    command("pull", gguf(manager, "a"), folder, check=True)
    (folder / ".weightlift-pull.json").unlink()
    flip(folder / "a.gguf", 9 * MIB)
    manager.serve({"a": {"source": str(folder) if is_local else "s3://bucket/model"}})
    manager.chat("a").error(503, "corrupt", "does not match weightlift.json")
    assert manager.events("start") == []


def test_a_caller_who_may_no_longer_read_the_model_is_not_served_from_the_cache(manager, bucket, cache):
    gguf(manager, "a")
    manager.serve(from_bucket("a"))
    start(manager, "a")
    stop(manager, "a", cache)
    bucket.fail(403, when=lambda request: request.range)
    manager.chat("a").error(503, "access_denied")


def test_a_whole_folder_has_the_models_own_names_and_mends_its_small_files(manager, bucket, cache):
    manager.install("transformers")
    tensors = save_big(source := manager.folder / "bucket/model")
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling": 1}')
    manager.serve({"a": {"source": "s3://bucket/model", "engine": "transformers"}})
    for _ in range(2):
        bucket.reset()
        assert manager.chat("a").status == manager.act("a", "unload").status == 200
        folder = Path(manager.events("start")[-1]["folder"], "a")
        assert_equal({k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}, tensors)
        for name in ("config.json", "1_Pooling/config.json", "model.safetensors.index.json"):
            assert (folder / name).read_bytes() == (source / name).read_bytes()
        flip(folder / "config.json", 0)
    assert bucket.bytes_sent < MIB and du(cache) < 41 * MIB
    assert "s3://bucket/model" in listed(cache) and len(listed(cache)) <= 2


def test_local_weights_with_other_names_are_linked_and_not_copied(manager, cache):
    manager.install("transformers")
    save_big(source := manager.folder / "local", shards=1)
    (source / "model.safetensors.index.json").unlink()
    weights = next(source.glob("*.safetensors")).rename(source / "mine.safetensors")
    manager.serve({"a": {"source": source, "engine": "transformers"}})
    assert manager.chat("a").status == 200
    folder = Path(manager.wait_event("start")["folder"], "a")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert {(folder / name).resolve() for name in index["weight_map"].values()} == {weights} and du(cache) < MIB


def test_a_file_with_no_version_is_fetched_at_each_start_and_stored_once(manager, files, cache):
    source = gguf(manager, "a")
    files.hook(lambda request, reply: reply.headers.pop("ETag", None) and None)
    manager.serve({"a": {"source": f"{files.url}/bucket/a.gguf"}})
    for offset in (MIB, 2 * MIB):
        flip(source, offset)
        assert start(manager, "a").read_bytes() == source.read_bytes()
        assert manager.act("a", "unload").status == 200
        eventually(lambda: not any(model["in_use"] for model in listed(cache).values()))
    assert du(cache) < 11 * MIB


def test_a_url_that_is_signed_again_is_not_stored_again(manager, files, cache):
    gguf(manager, "a")
    models = [{"a": {"source": f"{files.url}/bucket/a.gguf?X-Amz-Signature=hush{number}"}} for number in range(3)]
    manager.serve(models[0])
    given = start(manager, "a")
    files.reset()
    for signed_again in models[1:]:
        manager.reload(signed_again)
        assert start(manager, "a") == given
    assert not any(map(is_data, files.log)) and du(cache) < 11 * MIB
    assert not any(b"hush" in path.read_bytes() for path in cache.rglob("*") if path.is_file())


def test_the_limit_evicts_stopped_models_but_no_running_one(manager, bucket, cache):
    sources = {name: gguf(manager, name) for name in "abc"}
    manager.serve(from_bucket(*"abc"), cache_limit="25MiB")
    running = start(manager, "a")
    start(manager, "b")
    stop(manager, "b", cache)
    start(manager, "c")
    assert running.read_bytes() == sources["a"].read_bytes() and du(cache) < 25 * MIB
    assert "past its limit" not in manager.log
    assert start(manager, "b").read_bytes() == sources["b"].read_bytes()
    eventually(lambda: "past its limit of 25.0 MiB" in manager.log)


def test_vllms_loader_keeps_to_the_limit_and_its_compile_cache_is_leased(manager, bucket, cache):
    manager.install("vllm", "1.0+cpu")
    manager.safetensors()
    manager.serve({"a": {"source": "s3://bucket/model"}}, cache_limit="1GiB")
    assert manager.chat("a").status == 200
    event = manager.wait_event("start")
    extra = json.loads(event["args"][event["args"].index("--model-loader-extra-config") + 1])
    assert extra["cache_limit"] == 1 << 30
    (compiled := Path(event["env"]["VLLM_CACHE_ROOT"])).mkdir(parents=True, exist_ok=True)
    command("cache", "prune", "--all", "--cache-dir", cache, check=True)
    assert compiled.exists() and Path(event["args"][1], "config.json").exists()
    manager.stop()
    command("cache", "prune", "--all", "--cache-dir", cache, check=True)
    assert listed(cache) == {}


def test_a_starting_engine_keeps_its_version_while_another_manager_takes_the_next(manager, bucket, cache):
    first = gguf(manager, "a").read_bytes()
    manager.serve(from_bucket("a"))
    with manager.holding("start"):
        waiting = manager.begin_chat("a")
        args = manager.wait_event("start")["args"]
        gguf(manager, "a", mebibytes=9)
        (folder := manager.folder / "other").mkdir()
        other = Manager(folder)
        other.write(manager.config.read_text())
        try:
            loading = other.start().send("POST", "/api/models/a/load")
            manager.wait_event("start", count=2)
            command("cache", "prune", "--all", "--cache-dir", cache, check=True)
            assert Path(args[args.index("--model") + 1]).read_bytes() == first
            loading.close()
        finally:
            other.stop()
    assert finish(waiting).status == 200


def test_a_full_disk_evicts_and_does_not_block_a_start(manager, bucket):
    for name, mebibytes in {"a": 10, "b": 10, "c": 12}.items():
        gguf(manager, name, mebibytes)
    disk = manager.folder / "disk"
    fill = f'{sys.executable} -m weightlift cache fill s3://bucket/c.gguf --cache-dir "$0" --cache-limit 1TiB'
    script = f'{fill} && ! cp /dev/zero "$0/ballast" && exec "$@"'
    manager.command = [*on_small_disk(disk, "15m"), "sh", "-c", script, disk, *manager.command]
    manager.serve(from_bucket("a", "b"), cache_dir=disk, cache_limit="1TiB")
    for name in "ab":
        start(manager, name)
        assert manager.act(name, "unload").status == 200


def test_what_an_earlier_release_left_is_removed_and_the_rest_is_private(manager, bucket, cache):
    gguf(manager, "a")
    for name in (f"models/{'a' * 32}/{'b' * 32}", "compiled/vllm"):
        (cache / "serve" / name).mkdir(parents=True)
        (cache / "serve" / name / "old").touch()
    manager.serve(from_bucket("a"))
    given = start(manager, "a")
    eventually(lambda: not (cache / "serve").exists())
    (root,) = cache.iterdir()
    assert stat.S_IMODE(root.stat().st_mode) == 0o700 and given.resolve().is_relative_to(root)


def test_a_second_manager_gets_its_weights_from_the_shared_cache(manager, bucket, cache):
    source = gguf(manager, "a")
    models = {"a": {"source": "s3://bucket/a.gguf", "timeout": 150}}
    for node_cache, line in [("first", "10.0 MiB were added to it"), ("second", "10.0 MiB of the weights came from")]:
        bucket.reset()
        manager.serve(models, cache_dir=manager.folder / node_cache, shared_cache="shared")
        assert start(manager, "a").read_bytes() == source.read_bytes()
        manager.stop()
        assert line in manager.log
    assert not any(map(is_data, bucket.log))


def test_vllms_loader_is_given_the_shared_cache_and_a_broken_one_is_logged(manager, bucket):
    manager.install("vllm", "1.0+cpu")
    save_big(manager.folder / "bucket/model")
    (manager.folder / "broken").touch()
    manager.serve({"a": {"source": "s3://bucket/model"}}, shared_cache="broken")
    assert manager.chat("a").status == 200
    args = manager.wait_event("start")["args"]
    extra = json.loads(args[args.index("--model-loader-extra-config") + 1])
    assert extra["shared_cache"] == str(manager.folder / "broken")
    eventually(lambda: "nothing is added to the shared cache" in manager.log)
