"""Writes a small starting corpus for each fuzz target, with each format's own writer."""

import argparse
import collections
import json
import zipfile
from pathlib import Path

import numpy
import safetensors.torch
import torch
from gguf import GGMLQuantizationType, GGUFEndian, GGUFWriter
from tensorizer import EncryptionParams, TensorSerializer
from torch.utils.serialization import config

CORPUS = Path(__file__).parent / "corpus"


def plain():
    types = {"a": torch.float32, "b": torch.bfloat16, "c": torch.float8_e4m3fn, "d": torch.bool}
    return {name: torch.ones(2, 3).to(dtype) for name, dtype in types.items()} | {"scalar": torch.tensor(1)}


def seed_safetensors(folder):
    safetensors.torch.save_file(plain() | {"empty": torch.ones(0, 2)}, folder / "plain", {"format": "pt"})
    packed = torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"é\n": packed}, folder / "packed")


def seed_pytorch(folder):
    base = torch.ones(3, 4)
    marked = torch.ones(2)
    marked.note = 1
    packed = torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    states = {
        "plain": plain(),
        "views": {"a": base, "b": base.T, "c": base[1:, ::2], "d": base[0].expand(5, 4), "e": packed.T},
        "trainer": {"net": {"w": base}, "args": argparse.Namespace(lr=numpy.float32(1), w=base), "step": base[0, 0]},
        "module": {"model": torch.nn.ReLU(), "state_dict": {"w": base}, "counts": collections.defaultdict(list, a=[1])},
        "wrapped": {"model": torch.nn.Linear(2, 2).state_dict(keep_vars=True), "others": [2**70, 1.5, b"x", {1}]},
        "nested": {"a": [marked, {1: base}], "b": (torch.Size([2]), torch.device("cpu"))},
        "unloadable": {"model": {"a": base}, "b": [base.to_sparse(), base.to("meta")]},
    }
    # With a CRC, every change to the pickle would stop at that check.
    with config.patch({"save.compute_crc32": False}):
        for name, state in states.items():
            torch.save(state, folder / f"{name}-zip")
            for protocol in (2, 4):
                path = folder / f"{name}-legacy{protocol}"
                torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    torch.save({"a": base}, folder / "checked")
    with zipfile.ZipFile(folder / "checked") as source, zipfile.ZipFile(folder / "repacked", "w") as target:
        for name in source.namelist():
            with target.open(name, "w", force_zip64=True) as record:
                record.write(source.read(name))


def seed_gguf(folder):
    for order in GGUFEndian:
        writer = GGUFWriter(folder / order.name, "llama", endianess=order, split_max_tensors=2)
        writer.add_custom_alignment(8)
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("nested", [[1.5], [2.5]])
        writer.add_bool("flag", True)
        writer.add_tensor("a", numpy.ones((2, 3), numpy.float32))
        writer.add_tensor("b", numpy.ones(3, numpy.float16))
        writer.add_tensor("c", numpy.ones((1, 18), numpy.uint8), raw_dtype=GGMLQuantizationType.Q4_0)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def seed_tensorizer(folder):
    meta = {"a": torch.ones(2), "meta": torch.empty(3, device="meta")}
    files = {
        "plain": (plain(), None),
        "nested": ({"a": [{"b": torch.ones(2)}]}, None),
        "long": (meta | {"long": torch.empty(1 << 32, device="meta")}, None),
        "key": ({"a": torch.ones(2)}, EncryptionParams(bytes(32))),
        "passphrase": (meta, EncryptionParams.from_string("x", opslimit=1, memlimit=8192)),
    }
    for name, (state, encryption) in files.items():
        with open(folder / name, "wb+") as file:
            writer = TensorSerializer(file, encryption=encryption)
            # The writer keeps 256 KiB for its index, where nearly every mutation would be wasted.
            file.seek(65)
            file.write((300).to_bytes(8, "little"))
            file.truncate(file.seek(73 + 300))
            writer.write_state_dict(state)
            writer.close()


def seed_index(folder):
    index = {"metadata": {"total_size": 8}, "weight_map": {"a": "model-1.safetensors", "é": "./sub/model-2.bin"}}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (folder / encoding).write_text(json.dumps(index, indent=1), encoding)


def seed_block_manifest(folder):
    envelope = {"format": "weightlift-blocks", "version": 1}
    entry = {"size": 41, "sha256": "ab" * 32, "min_block": 8, "regions": [5, 36], "crc32": "0123abcd" * 5}
    (folder / "complete").write_text(json.dumps(envelope | {"state": "complete", "files": {"é": entry}}))
    (folder / "unfinished").write_text(json.dumps(envelope | {"state": "unfinished", "writer": "w"}))


if __name__ == "__main__":
    for seed in (seed_safetensors, seed_pytorch, seed_gguf, seed_tensorizer, seed_index, seed_block_manifest):
        folder = CORPUS / seed.__name__.removeprefix("seed_")
        folder.mkdir(parents=True, exist_ok=True)
        seed(folder)
