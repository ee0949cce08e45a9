"""The manual's links, and those of its examples that need no engine."""

import contextlib
import re
import shutil

import clouds
import manual
import pytest
import tensorizer
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from servers import need_sodium, point_aws_at
from support import assert_same, command

import weightlift


def llama():
    attention = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("q_proj", "o_proj")})
    return torch.nn.ModuleDict({"attention": attention, "lm_head": torch.nn.Linear(8, 2000)})


@pytest.fixture
def folder(tmp_path, files, hub, monkeypatch, isolated):
    """A model, which is also wherever the examples look for one on S3 and the Hub."""
    (folder := tmp_path / "models/llama").mkdir(parents=True)
    save_file(llama().state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    shutil.copytree(folder, tmp_path / "bucket/llama")
    for repository in ("org/name", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        hub.commit(repository, {path.name: path.read_bytes() for path in folder.iterdir()})
    point_aws_at(monkeypatch, files.url)
    (isolated / ".aws").mkdir()
    (isolated / ".aws/credentials").write_text("[lab]\naws_access_key_id = a\naws_secret_access_key = b\n")
    monkeypatch.chdir(tmp_path)
    return folder


def encrypt(folder, secret):
    """Returns the key."""
    need_sodium()
    encryption = tensorizer.EncryptionParams.from_string(secret)
    writer = tensorizer.TensorSerializer(folder.with_name("model.tensors"), encryption=encryption)
    writer.write_state_dict(weightlift.load(folder))
    writer.close()
    return bytes(encryption.key)


@manual.each("plain")
def test_an_example_runs(example, folder, files, tmp_path, monkeypatch, request):
    places = {"/models": folder.parent, "/var/cache": tmp_path, "http://minio:9000": files.url, "SOURCE": folder}
    places["/mnt/shared"] = tmp_path / "shared"
    names = {"source": folder, "model": llama(), "rank": 1, "world_size": 2, "device": "cpu", "secret": "sesame"}
    with contextlib.ExitStack() as stack:
        if "gs://" in example.text:
            stack.enter_context(clouds.gcs(monkeypatch, folder, "models"))
        if "az://" in example.text:
            names["sas"] = stack.enter_context(clouds.azure(monkeypatch, folder, "myaccount", "models"))
        if "s3://mirror/" in example.text:
            request.getfixturevalue("minio").upload(tmp_path / "nothing", "mirror")
        if "oci://" in example.text:
            places["oci://localhost:5000"] = repository = request.getfixturevalue("registry").repository
            command("push", folder, f"{repository}/team/llama:v1", check=True)
        if "decryption_key" in example.text:
            names["key"] = encrypt(folder, names["secret"])
        if "distributed" in example.text:
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        if "cache prune s3://" in example.text:
            command("cache", "fill", example.text.split()[3], "--cache-dir", tmp_path / "weightlift", check=True)
        if "push tuned " in example.text:
            shutil.copytree(folder, tmp_path / "tuned")
        left = example.at(places).run(names)
    if "load_into(model" in example.text:
        assert_same(left["model"].state_dict(), weightlift.load(folder))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_leads_to_every_page():
    reached = set()
    for page in [*manual.PAGES, manual.ROOT / "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / path).resolve() if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
            reached |= {target} if page.name == "README.md" else set()
    assert set(manual.PAGES[1:]) <= reached
