"""`weightlift push`: what it copies, keeps, replaces and refuses."""

import base64
import json
import os
import time

import gguf
import google_crc32c
import pytest
import tensorizer
import torch
from big import MIB, assert_equal, flip, write_sums
from destinations import (
    JOURNAL,
    RECORD,
    Relay,
    digests,
    files_in,
    is_part,
    make_model,
    outcome,
    push,
    refused,
    start_push,
    uploaded,
)
from servers import Reply
from support import command, hollow

import weightlift

SHARD = "model-00001-of-00002.safetensors"


def load(place):
    return weightlift.load(place.url, framework="numpy", verify=True)


def test_a_model_is_copied_kept_refused_and_replaced(place, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    small = {"chat_template.jinja": "old", "1_Pooling/config.json": "{}", "merges.txt": ""}
    tensors = make_model(old, size=17 * MIB, **small)
    mine = {"README.md": b"mine", "runs/events.bin": b"mine too"}
    for name, data in mine.items():
        place.put(name, data)
    result = push(old, place.url)
    assert {file["name"]: file["sha256"] for file in result["files"]} == digests(files_in(old))
    assert result["bytes_uploaded"] == sum(map(len, files_in(old).values()))
    place.assert_holds(old, mine)
    assert_equal(load(place), tensors)

    again = push(old, place.url)
    assert uploaded(again) == set() and again["bytes_read"] < MIB

    tensors, before = make_model(new, seed=1, shards=3), digests(place.files())
    assert "--overwrite" in (text := refused("invalid_argument", new, place.url))
    assert "holds another model" in text and SHARD in text
    assert digests(place.files()) == before

    removed = push(new, place.url, "--overwrite")["removed"]
    assert set(removed) == {*small, SHARD, SHARD.replace("00001", "00002")}
    place.assert_holds(new, mine)
    assert_equal(load(place), tensors)


def test_a_fine_tune_of_the_same_shape_is_another_model(place, tmp_path):
    make_model(tmp_path / "base")
    tensors = make_model(tmp_path / "tuned", seed=1)
    push(tmp_path / "base", place.url)
    refused("invalid_argument", tmp_path / "tuned", place.url)
    push(tmp_path / "tuned", place.url, "--overwrite")
    place.assert_holds(tmp_path / "tuned")
    assert_equal(load(place), tensors)


def test_the_hub_is_mirrored_and_not_read_twice(hub, s3, tmp_path):
    make_model(tmp_path / "m")
    hub.commit("org/name", files_in(tmp_path / "m") | {"README.md": b"no part of it"})
    assert push("hf://org/name", s3.url)["left_out"] == ["README.md"]
    s3.assert_holds(tmp_path / "m")
    hub.cdn.reset()
    assert uploaded(push("hf://org/name", s3.url)) == set()
    assert hub.cdn.bytes_sent < MIB


def test_a_second_push_changes_nothing(s3, serve, tmp_path):
    make_model(tmp_path / "m")
    push(tmp_path / "m", s3.url)
    relay = serve(Relay(s3))
    push(tmp_path / "m", s3.url, environment=relay.environment)
    assert relay.changes() == [] and relay.bytes_sent < 100_000


def test_files_that_another_tool_uploaded_are_compared_and_kept(s3, tmp_path):
    make_model(model := tmp_path / "m")
    for name, data in files_in(model).items():
        s3.put(name, data)
    assert uploaded(push(model, s3.url)) == set()
    s3.assert_holds(model)
    assert SHARD in json.loads(s3.files()[RECORD])["files"]

    s3.put(SHARD, (model / SHARD).read_bytes()[:-1] + b"?")
    assert f"{SHARD}  differs" in refused("invalid_argument", model, s3.url)
    assert uploaded(push(model, s3.url, "--overwrite")) == {SHARD}
    s3.assert_holds(model)


def test_another_tools_model_leaves_nothing_that_an_engine_would_pick_up(local, tmp_path):
    stale = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors", "chat_template.jinja"]
    others = dict.fromkeys(["notes.json", "optimizer.pt", "other.gguf", "embeddings.safetensors"], b"mine")
    for name in [*stale, *others]:
        local.put(name, b"mine")
    make_model(tmp_path / "m")
    refused("invalid_argument", tmp_path / "m", local.url)
    result = push(tmp_path / "m", local.url, "--overwrite")
    assert sorted(result["removed"]) == sorted(stale)
    assert [warning["code"] for warning in result["warnings"]] == ["other_weights"]
    local.assert_holds(tmp_path / "m", others)


def pickled_model(folder, name, config):
    folder.mkdir()
    torch.save({"w": torch.arange(4.0)}, folder / name)
    (folder / "config.json").write_text(config)
    return folder


def test_a_model_of_another_format_leaves_no_old_weights_with_its_config(local, tmp_path):
    make_model(tmp_path / "old", size=10)
    push(tmp_path / "old", local.url)
    new = pickled_model(tmp_path / "new", "consolidated.pth", "{}")
    assert SHARD in refused("invalid_argument", new, local.url)
    push(new, local.url, "--overwrite")
    local.assert_holds(new)
    assert list(load(local)) == ["w"]


def test_a_self_contained_model_shares_a_folder_only_if_it_shares_the_config(local, tmp_path):
    make_model(old := tmp_path / "old", size=10)
    push(old, local.url)
    (new := tmp_path / "new").mkdir()
    writer = tensorizer.TensorSerializer(new / "model.tensors")
    writer.write_state_dict({"w": torch.arange(4.0)})
    writer.close()
    (new / "config.json").write_text("{}")
    result = push(new, local.url, "--overwrite")
    assert (result["removed"], [warning["code"] for warning in result["warnings"]]) == ([], ["other_weights"])
    (new / "config.json").write_text('{"other": true}')
    assert SHARD in refused("invalid_argument", new, local.url)
    push(new, local.url, "--overwrite")
    local.assert_holds(new)


def test_weights_that_were_pushed_beside_a_model_outlast_it(local, tmp_path):
    torch.save({"w": torch.arange(4.0)}, tmp_path / "ema.pt")
    push(tmp_path / "ema.pt", local.url)
    for seed in range(2):
        make_model(tmp_path / str(seed), seed, size=10)
        assert push(tmp_path / str(seed), local.url, "--overwrite")["removed"] == []


def test_a_model_with_mistrals_config_does_not_get_the_old_one(local, tmp_path):
    make_model(tmp_path / "old", size=10)
    push(tmp_path / "old", local.url)
    make_model(new := tmp_path / "new", seed=1, shards=1, size=10)
    (new / "config.json").rename(new / "params.json")
    push(new, local.url, "--overwrite")
    local.assert_holds(new)


def test_a_template_that_has_left_the_source_leaves_its_mirror(local, tmp_path):
    make_model(model := tmp_path / "m", size=10, **{"chat_template.jinja": "old"})
    push(model, local.url)
    (model / "chat_template.jinja").unlink()
    local.put("merges.txt", b"mine")
    assert push(model, local.url)["removed"] == []
    assert push(model, local.url, "--overwrite")["removed"] == ["chat_template.jinja"]
    local.assert_holds(model, {"merges.txt": b"mine"})


def test_a_source_is_never_converted_in_place(place, tmp_path):
    for name, data in files_in(pickled_model(tmp_path / "m", "pytorch_model.bin", "{}")).items():
        place.put(name, data)
    before = place.files()
    for source in (place.url, f"{place.url.rstrip('/')}/pytorch_model.bin"):
        assert "the source itself" in refused("invalid_argument", source, place.url, "--dtype=bf16", "--overwrite")
    assert place.files() == before
    push(place.url, f"{place.url.rstrip('/')}/bf16", "--dtype=bf16")
    assert before.items() < place.files().items()


def test_a_node_cache_does_not_hide_that_the_destination_is_the_source(s3, tmp_path, monkeypatch):
    for name, data in files_in(pickled_model(tmp_path / "m", "pytorch_model.bin", "{}")).items():
        s3.put(name, data)
    before = s3.files()
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(tmp_path / "cache"))
    assert "the source itself" in refused("invalid_argument", s3.url, s3.url, "--dtype=bf16", "--overwrite")
    assert s3.files() == before


def test_a_link_does_not_hide_that_the_destination_holds_the_source(tmp_path):
    real = pickled_model(tmp_path / "real", "pytorch_model.bin", "{}")
    (tmp_path / "alias").symlink_to(real)
    (links := tmp_path / "links").mkdir()
    (links / "pytorch_model.bin").symlink_to(real / "pytorch_model.bin")
    before = files_in(real)
    for source, destination in [(real, tmp_path / "alias"), (links, real), (links, links)]:
        assert "the source itself" in refused("invalid_argument", source, destination, "--dtype=bf16", "--overwrite")
    assert files_in(real) == before
    push(pickled_model(real / "checkpoint-9", "pytorch_model.bin", "[]"), real, "--overwrite")
    assert (real / "config.json").read_text() == (real / "checkpoint-9/config.json").read_text()


def test_the_users_own_hashes_stay_and_a_foreign_record_is_not_replaced(local, tmp_path):
    make_model(tmp_path / "m")
    local.put("SHA256SUMS", line := b"%s  data.csv\n" % (b"0" * 64))
    local.put(RECORD, b'{"mine": 1}')
    assert RECORD in refused("invalid_argument", tmp_path / "m", local.url)
    os.remove(f"{local.url}/{RECORD}")
    push(tmp_path / "m", local.url)
    assert line in local.files()["SHA256SUMS"]


def test_a_journal_cannot_name_files_outside_the_folder(local, tmp_path):
    make_model(tmp_path / "old")
    make_model(tmp_path / "new", seed=1)
    push(tmp_path / "old", local.url)
    (victim := tmp_path / "out/precious.json").write_text("mine")
    journal = json.loads(local.files()[JOURNAL])
    journal["files"]["../precious.json"] = journal["files"]["config.json"]
    local.put(JOURNAL, json.dumps(journal).encode())
    push(tmp_path / "new", local.url, "--overwrite")
    assert victim.exists()


@pytest.mark.parametrize("has_model", [False, True])
def test_a_source_that_fails_its_hash_changes_nothing(s3, tmp_path, has_model):
    if has_model:
        make_model(tmp_path / "old", seed=1)
        push(tmp_path / "old", s3.url)
    before = digests(s3.files())
    make_model(bad := tmp_path / "bad")
    write_sums(bad)
    for shard in bad.glob("*.safetensors"):
        flip(shard, 500_000)
    assert "does not match its hash" in refused("corrupt", bad, s3.url, "--overwrite")
    assert (digests(s3.files()), s3.open_uploads()) == (before, [])
    push(bad, s3.url, "--overwrite", "--no-verify")


def test_each_side_has_its_own_storage_options(s3, files, minio, tmp_path, monkeypatch):
    make_model(tmp_path / "bucket/m")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    push("s3://bucket/m", s3.url, "-o", f"endpoint_url={files.url}", "-O", f"access_key_id={minio.key}",
         "-O", f"secret_access_key={minio.secret}")  # fmt: skip
    s3.assert_holds(tmp_path / "bucket/m")


def test_a_server_without_ranges_is_read_in_order(local, files, tmp_path):
    make_model(tmp_path / "m", shards=1, size=20 * MIB)
    whole = (tmp_path / "m/model.safetensors").read_bytes()
    files.hook(lambda *_: Reply(200, whole, {"ETag": '"1"'}), when=lambda it: it.path == "/m/model.safetensors")
    push(f"{files.url}/m/model.safetensors", local.url)
    local.assert_holds(tmp_path / "m")


def test_gcs_joins_more_parts_than_one_request_may_name(gcs, serve, tmp_path):
    """The relay swaps each part for its number, and vouches for it, so that the emulator need not hold 528 MiB."""

    def shrink(request):
        if is_part(request):
            sums[request.query["name"]] = google_crc32c.Checksum(request.body).digest()
            request.body = request.query["name"].rpartition("/")[2].encode() + b","
            request.headers.replace_header("Content-Length", str(len(request.body)))

    def vouch(request, reply):
        crc32c = base64.b64encode(sums[request.query["name"]]).decode()
        reply.body = json.dumps(json.loads(reply.body) | {"crc32c": crc32c}).encode()

    sums, relay = {}, serve(Relay(gcs))
    relay.before = shrink
    relay.hook(vouch, when=is_part)
    model = hollow(tmp_path / "model.safetensors", {"w": 520 * MIB})
    push(model, gcs.url, "--no-verify", "--memory-limit=128MiB", environment=relay.environment)
    assert gcs.model() == digests({"model.safetensors": b"".join(b"%d," % part for part in range(33))})
    composed = [json.loads(request.body) for request in relay.log if request.path.endswith("/compose")]
    assert max(len(request["sourceObjects"]) for request in composed) == 32


def test_memory_is_bounded(local, tmp_path):
    model = hollow(tmp_path / "model.safetensors", {"w": 400 * MIB})
    process = start_push(model, local.url, "--no-verify", "--memory-limit=32MiB")
    peak = 0
    while process.poll() is None:
        with open(f"/proc/{process.pid}/status") as status:
            peak = max([peak, *(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))])
        time.sleep(0.01)
    assert outcome(process)["bytes_uploaded"] > 400 * MIB > 150 * MIB > peak
    os.remove(f"{local.url}/model.safetensors")


@pytest.mark.parametrize(
    ("destination", "code", "text"),
    [
        ("hf://org/name", "unsupported", "s3://bucket/prefix"),
        ("http://127.0.0.1:1/x", "unsupported", "cannot be written"),
        ("ftp://host/x", "unsupported", "kind of destination"),
        ("s3://", "invalid_argument", "the destination does not start with a bucket"),
        ("s3:/bucket/x", "invalid_argument", "two slashes"),
        ("s3://absent-bucket/x", "not_found", "no bucket"),
        ("m/config.json", "invalid_argument", "is not a folder"),
        ("./out/model.safetensors", "invalid_argument", "end it with a slash"),
        ("s3://bucket/model.pt", "invalid_argument", "named like a file"),
        ("", "invalid_argument", "the destination is empty"),
    ],
)
def test_a_wrong_destination_is_explained(minio, tmp_path, monkeypatch, destination, code, text):
    make_model(tmp_path / "m", size=10)
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert text in refused(code, "./m", destination)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_unreachable_destination_fails_soon(s3, deaf_url, tmp_path):
    make_model(tmp_path / "m", size=10)
    assert "cannot connect" in refused("unavailable", tmp_path / "m", s3.url, "-O", f"endpoint_url={deaf_url}")


def test_a_reader_of_s3_may_not_write(s3, minio, tmp_path):
    make_model(tmp_path / "old")
    make_model(tmp_path / "new", seed=1)
    push(tmp_path / "old", s3.url)
    before = digests(s3.files())
    allowed = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allowed]})
    role = minio.client("sts").assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="reader", Policy=policy)
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    reader = {f"AWS_{name}": role["Credentials"][field] for name, field in names.items()}
    text = refused("access_denied", tmp_path / "new", s3.url, "--overwrite", environment=reader)
    assert "s3:PutObject" in text and not any(secret in text for secret in reader.values())
    assert digests(s3.files()) == before


def test_a_sas_for_reading_may_not_write(azure, tmp_path):
    make_model(tmp_path / "m")
    text = refused("access_denied", tmp_path / "m", azure.url, "-O", f"sas_token={azure.read_only_sas}")
    assert "sp=rcwdl" in text and "sig=" not in text
    assert azure.files() == {}


def test_a_link_does_not_lead_a_write_out_of_the_folder(local, tmp_path):
    make_model(tmp_path / "m", size=10, **{"1_Pooling/config.json": "{}"})
    (tmp_path / "elsewhere").mkdir()
    local.put("README.md", b"")
    os.symlink(tmp_path / "elsewhere", f"{local.url}/1_Pooling")
    assert "is a link" in refused("invalid_argument", tmp_path / "m", local.url)
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_new_folder_may_look_like_a_hub_id_and_progress_is_logged(tmp_path):
    make_model(tmp_path / "m")
    done = command("push", "./m", "models/llama", cwd=tmp_path, env=os.environ | {"WEIGHTLIFT_PROGRESS": "true"})
    assert f"pushed 5 files, 2.1 MiB, to {tmp_path}/models/llama" in done.stdout, done.stderr
    assert "weightlift: wrote " in done.stderr


@pytest.mark.parametrize("name", ["q.gguf", "q.GGUF"])
def test_a_gguf_file_is_pushed_beside_a_model_in_any_letter_case(tmp_path, name):
    make_model(tmp_path / "model")
    push(tmp_path / "model", tmp_path / "dest")
    writer = gguf.GGUFWriter(tmp_path / name, "llama")
    writer.add_tensor("w", torch.ones(4).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert push(tmp_path / name, tmp_path / "dest", "--overwrite")["removed"] == []
    assert (tmp_path / "dest" / SHARD).exists()


def test_a_replaced_models_pickle_is_removed_under_any_usual_name(tmp_path):
    for name in ("model.bin", "best.pt"):
        (source := tmp_path / name.partition(".")[0]).mkdir()
        (source / "config.json").write_text("{}")
        torch.save({name: torch.ones(1)}, source / name)
        push(source, tmp_path / "dest", "--overwrite")
    assert not (tmp_path / "dest/model.bin").exists()
    assert list(weightlift.load(tmp_path / "dest")) == ["best.pt"]
