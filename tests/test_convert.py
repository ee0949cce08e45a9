"""`push --format safetensors` and `--dtype`, against torch's own conversion."""

import json
import shutil
import uuid

import gguf
import numpy as np
import pytest
import tensorizer
import torch
from big import flip, write_sums
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from servers import need_sodium, point_aws_at
from support import assert_same, command, hollow, noise, python

import weightlift

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "bucket/source").mkdir(parents=True)
    (folder / "config.json").write_text('{"torch_dtype": "float32"}')
    return folder


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


def push(*arguments):
    done = command("push", *arguments)
    assert done.returncode == 0, done.stderr
    return done


def read(folder):
    return {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in load_file(path).items()}


def names(folder):
    return {path.name for path in folder.glob("[!.]*")} - {"SHA256SUMS", "weightlift.json"}


def state():
    """Tensors of many sizes, so that some must move to keep the others aligned."""
    base = torch.randn(40, 33, generator=torch.Generator().manual_seed(0))
    tensors = {"mask": base[0, :7] > 0, "odd": base[1].half(), "weight": base, "steps": torch.tensor(5)}
    return tensors | {"tied": base, "transposed": base.T, "rows": base[3:6], "empty": torch.ones(0, 2)}


def write_tensorizer(tensors, path, **options):
    writer = tensorizer.TensorSerializer(path, **options)
    writer.write_state_dict({name: tensor.contiguous().clone() for name, tensor in tensors.items()})
    writer.close()


WRITERS = {
    "pytorch_model.bin": torch.save,
    "old.pt": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "model.tensors": write_tensorizer,
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_become_safetensors(source, dest, name):
    WRITERS[name](state(), source / name)
    push(source, dest, "--format", "safetensors")
    assert names(dest) == {"config.json", "model.safetensors"}
    assert_same(read(dest), state())
    assert (dest / "config.json").read_text() == (source / "config.json").read_text()


def test_shards_get_a_new_index_on_their_way_between_buckets(source, dest, minio):
    tensors, weight_map = {f"w{n}": noise(100, seed=n) for n in range(6)}, {}
    for number, part in enumerate((["w0", "w1", "w2", "w3"], ["w4", "w5"]), 1):
        torch.save(
            {name: tensors[name] for name in part}, source / (file := f"pytorch_model-0000{number}-of-00002.bin")
        )
        weight_map |= dict.fromkeys(part, file)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    minio.client().create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    push(source, f"s3://{bucket}/old")
    converting = (f"s3://{bucket}/old", f"s3://{bucket}/new", "--format", "safetensors", "--max-shard-size", "800")
    push(*converting)
    assert all(file["kept"] for file in json.loads(push(*converting, "--json").stdout)["files"])
    assert command("pull", f"s3://{bucket}/new", dest).returncode == 0
    shards = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert names(dest) == {"config.json", "model.safetensors.index.json", *shards}
    index = json.loads((dest / "model.safetensors.index.json").read_text())
    assert index == {"metadata": {"total_size": 2400}, "weight_map": {f"w{n}": shards[n // 2] for n in range(6)}}
    assert_same(read(dest), tensors)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors"])
def test_floats_are_converted_as_torch_converts_them(source, dest, name, dtype):
    # Only the bits of a NaN are left open: torch's own differ between processors.
    floats = {str(kind): noise(257, 255, dtype=kind).nan_to_num(1, torch.inf, -torch.inf) for kind in FLOATS}
    floats["near"] = torch.randn(1 << 18, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    others = {"ids": torch.arange(5), "fp8": noise(3, dtype=torch.float8_e4m3fn), "waves": noise(2, dtype=torch.cfloat)}
    (torch.save if name.endswith(".bin") else save_file)(floats | others, source / name)
    assert "became infinite" in push(source, dest, "--dtype", dtype).stderr
    assert_same(read(dest), {name: tensor.to(getattr(torch, dtype)) for name, tensor in floats.items()} | others)
    assert json.loads((dest / "config.json").read_text()) == {"torch_dtype": dtype}


def test_only_the_dtypes_in_the_config_change(source, dest):
    config = """{"z": "a \\" \\"dtype\\": \\"float32\\"", "dtype" :
        "%s", "limit": [0.0, Infinity], "mamba_ssm_dtype": "float32", "quantization_config": null,
        "text_config": {"torch_dtype": "%s"}, "vision_config": {"dtype": null}, "ids": {"dtype": "int64"}}"""
    (source / "config.json").write_text(config % ("float32", "float16"))
    save_file({"a": torch.ones(2)}, source / "model.safetensors", {"step": "7"})
    push(source, dest, "--dtype", "bf16")
    assert (dest / "config.json").read_text() == config % ("bfloat16", "bfloat16")
    assert safe_open(dest / "model.safetensors", "pt").metadata() == {"step": "7", "format": "pt"}


def test_safetensors_are_copied_as_they_are(source, dest):
    save_file({"a": torch.ones(2)}, source / "model.safetensors")
    push(source, dest, "--format", "safetensors")
    assert (dest / "model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()


def test_an_adapter_keeps_its_name_and_stays_one_file(source, dest):
    (source / "config.json").rename(source / "adapter_config.json")
    torch.save({"a": noise(9), "b": noise(9)}, source / "adapter_model.bin")
    push(source, dest, "--format", "safetensors", "--max-shard-size", "10")
    assert names(dest) == {"adapter_config.json", "adapter_model.safetensors"}


def test_an_encrypted_file_needs_its_passphrase(source, dest, monkeypatch):
    need_sodium()
    tensors = {name: tensor for name, tensor in state().items() if tensor.numel()}
    write_tensorizer(tensors, source / "model.tensors", encryption=tensorizer.EncryptionParams.from_string("sesame"))
    assert "error[access_denied]" in command("push", source, dest, "--format", "safetensors").stderr
    monkeypatch.setenv("WEIGHTLIFT_PASSPHRASE", "sesame")
    push(source, dest, "--format", "safetensors")
    assert_same(read(dest), tensors)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.tensors", "model.safetensors"])
def test_a_damaged_source_is_not_given_new_hashes(source, dest, name):
    tensors = {"a": torch.ones(4500, 1024), "b": torch.ones(4500, 1024)}
    WRITERS.get(name, save_file)(tensors, source / name)
    if name == "model.safetensors":
        write_sums(source)
    flip(source / name, 20 << 20)
    done = command("push", source, dest, "--dtype", "float32", "--max-shard-size", "1MB")
    assert "error[corrupt]" in done.stderr
    assert not (dest / "SHA256SUMS").exists() and "b" not in read(dest)


def test_a_damaged_config_is_not_given_a_new_hash(source, dest):
    save_file({"a": torch.ones(2)}, source / "model.safetensors")
    write_sums(source)
    (source / "config.json").write_text('{"torch_dtype": "float64"}')
    assert "error[corrupt]" in command("push", source, dest, "--dtype", "bf16").stderr


def test_what_cannot_be_converted_is_refused(source, dest):
    def refusal(*flags):
        done = command("push", source, dest, *flags)
        assert done.returncode and not dest.exists()
        return done.stderr

    writer = gguf.GGUFWriter(source / "model.gguf", "llama")
    writer.add_tensor("a", np.ones(4, "f4"))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    assert "cannot convert a GGUF model" in refusal("--dtype", "bf16")
    (source / "model.gguf").unlink()
    torch.save({"waves": torch.ones(2, dtype=torch.complex128)}, source / "pytorch_model.bin")
    assert "`waves` is C128" in refusal("--format", "safetensors")
    torch.save({"weight": torch.ones(2)}, source / "pytorch_model.bin")
    assert "bfloat16" in refusal("--dtype", "int8")
    (source / "config.json").write_text('{"text_config": {"quantization_config": {"quant_method": "fp8"}}}')
    assert "quantized" in refusal("--dtype", "bf16")
    (source / "config.json").write_text("{}")
    for name, text in {"hf_quant_config.json": "{}", "params.json": '{"quantization": {"qformat_weight": 8}}'}.items():
        (source / name).write_text(text)
        assert f"its {name} shows to be quantized" in refusal("--dtype", "bf16")
        (source / name).unlink()


def test_memory_stays_far_below_the_size_of_a_tensor(source, dest, files, monkeypatch):
    point_aws_at(monkeypatch, files.url)
    hollow(source / "model.safetensors", {"a": 400 << 20})
    code = """
        import sys, weightlift
        assert weightlift._native.main(["weightlift", "push", *sys.argv[1:]]) == 0
        print(int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) >> 10)
    """
    printed = python(code, "s3://bucket/source", dest, "--dtype", "bf16", "--memory-limit", "64MiB")
    assert int(printed.split()[-1]) < 250
    assert weightlift.open(dest).tensors["a"].nbytes == 400 << 20
    shutil.rmtree(dest)


@pytest.mark.parametrize("flags", [["--dtype", "float16"], ["--max-shard-size", "100"]])
def test_a_config_that_names_the_weights_names_the_new_ones(source, dest, flags):
    tensors = {"a": torch.ones(20), "b": torch.zeros(20)}
    save_file(tensors, source / "odd.safetensors")
    (source / "config.json").write_text('{"transformers_weights": "odd.safetensors", "limit": Infinity}')
    push(source, dest, *flags)
    is_sharded = "--max-shard-size" in flags
    named = "model.safetensors.index.json" if is_sharded else "model.safetensors"
    assert (dest / "config.json").read_text() == f'{{"transformers_weights": "{named}", "limit": Infinity}}'
    assert_same(weightlift.load(dest), {name: t if is_sharded else t.half() for name, t in tensors.items()})


@pytest.mark.parametrize("write", [torch.save, write_tensorizer])
def test_a_file_whose_name_gives_no_format_is_converted_too(source, dest, write):
    tensors = {"weight": noise(4, 4)}
    write(tensors, str(source / "weights.dat"))
    push(source / "weights.dat", dest, "--format", "safetensors")
    assert names(dest) == {"config.json", "model.safetensors"}
    assert_same(read(dest), tensors)
