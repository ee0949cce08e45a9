"""Parts of tensors: `checkpoint[name][...]` and `shard=`."""

import random

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from servers import need_sodium
from support import assert_same, fails, noise, raw

import weightlift
from weightlift import Shard

STATE = {
    "cube": noise(7, 9, 11, dtype=torch.bfloat16),
    "wide": noise(3, 5, 40_000, seed=1),
    "vector": noise(10, dtype=torch.int64),
    "scalar": noise(dtype=torch.float16),
    "empty": noise(0, 4, dtype=torch.uint8),
}


@pytest.fixture
def save(tmp_path):
    def save(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


def tensorized(path, **options):
    from tensorizer import TensorSerializer

    writer = TensorSerializer(path, **options)
    writer.write_state_dict({name: tensor for name, tensor in STATE.items() if name != "empty"})
    writer.close()
    return path


@pytest.fixture(params=["safetensors", "transposed", "verified", "encrypted"])
def opened(request, save, tmp_path):
    if request.param == "safetensors":
        return weightlift.open(save(STATE))
    if request.param == "transposed":
        torch.save(
            {
                name: t.transpose(0, -1).clone(memory_format=torch.contiguous_format).transpose(0, -1)
                for name, t in STATE.items()
            },
            tmp_path / "model.pt",
        )
        return weightlift.open(tmp_path / "model.pt")
    if request.param == "verified":
        return weightlift.open(tensorized(tmp_path / "model.tensors"), verify=True)
    from tensorizer import EncryptionParams

    need_sodium()
    secret = EncryptionParams.random()
    return weightlift.open(tensorized(tmp_path / "model.tensors", encryption=secret), decryption_key=secret.key)


def any_index(shape, rng):
    def item(size):
        if size and rng.random() < 0.25:
            return rng.randrange(-size, size)
        ends = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, 1, 2, 5]))

    items = [item(size) for size in shape]
    start = rng.randint(0, len(items))
    items[start : rng.randint(start, len(items))] = [...]
    return tuple([None] * (rng.random() < 0.2) + items)


def test_any_index_gives_what_torch_gives(opened):
    rng = random.Random(0)
    for name in opened:
        for index in (any_index(STATE[name].shape, rng) for _ in range(60)):
            assert_same({"": opened[name][index]}, {"": STATE[name][index]})


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_each_rank_gets_what_tensor_split_gives(opened, dim):
    dims = {"*": dim, "vector": 0}
    for world_size in (1, 2, 4):
        for rank in range(world_size):
            whole = {name: STATE[name] for name in opened}
            cut = {n: t.tensor_split(world_size, dims.get(n, dim))[rank] if t.dim() else t for n, t in whole.items()}
            shard = Shard(rank, world_size, dims)
            filled = {name: torch.empty(part.shape, dtype=part.dtype) for name, part in cut.items()}
            opened.load_into(filled, shard=shard)
            for found in (opened.load(shard=shard), dict(opened.stream(shard=shard, memory_limit=1)), filled):
                assert_same(found, cut)


def test_a_part_of_a_damaged_tensor_fails_its_hash(tmp_path):
    path = tensorized(tmp_path / "model.tensors")
    content = bytearray(path.read_bytes())
    content[content.index(raw(STATE["wide"])[-64:].numpy().tobytes())] ^= 1
    path.write_bytes(content)
    with fails("corrupt", "wide"):
        weightlift.open(path, verify=True)["wide"][0]


def test_parts_of_views_that_share_a_storage_are_right(tmp_path):
    base = noise(8, 20_000).clone()
    views = {"all": base, "late": base[2:], "early": base[1:5], "columns": base[:, 5000:]}
    torch.save(views, tmp_path / "model.pt")
    for dim in (0, 1):
        found = weightlift.load(tmp_path / "model.pt", shard=Shard(1, 2, {"*": dim}))
        assert_same(found, {name: view.tensor_split(2, dim)[1] for name, view in views.items()})


def test_rows_and_long_runs_are_read_alone_and_short_runs_read_through(save, files):
    tensors = {"rows": noise(64, 16_384), "experts": noise(4, 512, 1024, seed=1)}
    checkpoint = weightlift.open(f"{files.url}/{save(tensors).name}")
    for name, index, requests, share in [
        ("rows", np.s_[16:32], 1, 0.25),
        ("experts", np.s_[:, 128:256], 4, 0.25),
        ("experts", np.s_[..., :256], 2, 1),
    ]:
        files.reset()
        assert_same({name: checkpoint[name][index]}, {name: tensors[name][index]})
        assert len(files.asked()) == requests and sum(files.asked()) <= share * tensors[name].nbytes


def test_q_k_and_v_land_in_one_fused_tensor(save):
    tensors = {name: noise(rows, 6, seed=rows) for name, rows in (("q", 8), ("k", 4), ("v", 2))}
    fused = torch.zeros(7, 6)
    views = dict(zip("qkv", fused.split([4, 2, 1]), strict=True))
    weightlift.load_into(views, save(tensors), shard=Shard(1, 2, {"?": 0}))
    assert_same({"": fused}, {"": torch.cat([tensor.chunk(2)[1] for tensor in tensors.values()])})
    with fails("mismatch", "'q'", "this rank's part is [2, 6]"):
        weightlift.load_into(views, save(tensors), shard=Shard(1, 4, {"?": 0}))


def test_the_longest_pattern_decides_and_a_load_can_drop_the_shard(save):
    tensors = {name: noise(4, 4) for name in ("a.up", "a.down", "a.norm")}
    checkpoint = weightlift.open(save(tensors), shard=Shard(0, 2, {"*": 0, "*.down": 1, "*.norm": None}))
    shapes = {name: tuple(tensor.shape) for name, tensor in checkpoint.load().items()}
    assert shapes == {"a.up": (2, 4), "a.down": (4, 2), "a.norm": (4, 4)}
    assert_same(checkpoint.load(shard=None), tensors)
    assert checkpoint["a.up"][:].shape == (4, 4)


def test_wrong_cuts_say_what_is_wrong(save):
    checkpoint = weightlift.open(save(STATE))
    with fails("invalid_argument", "`vector`", "dimension 1"):
        checkpoint.load(shard=Shard(0, 2, {"*": 1}))
    with pytest.warns(weightlift.LoadWarning, match="no tensor matches `cub`"):
        checkpoint.load(shard=Shard(0, 2, {"cub": 0}))
    for index in (np.s_[::-1], [0, 1], True, torch.tensor([1]), 0.5):
        with fails("invalid_argument"):
            checkpoint["cube"][index]
    for index in (7, -8, (0, 0, 0, 0), (..., ...)):
        with pytest.raises(IndexError, match="cube"):
            checkpoint["cube"][index]
    with pytest.raises(KeyError):
        checkpoint["absent"]


def test_files_saved_for_each_rank_are_not_cut_again(tmp_path):
    for rank in range(2):
        save_file({"w": noise(4, 4)}, tmp_path / f"model-rank-{rank}-part-0.safetensors")
    with fails("invalid_argument", "cut already"):
        weightlift.load(tmp_path, shard=Shard(0, 2, {"*": 0}))


def test_f4_is_cut_at_whole_bytes(save):
    packed = noise(4, 6, dtype=torch.uint8)
    checkpoint = weightlift.open(save({"w": packed.view(torch.float4_e2m1fn_x2)}))
    assert torch.equal(checkpoint["w"][1:, 4:10].view(torch.uint8), packed[1:, 2:5])
    assert torch.equal(checkpoint.load(shard=Shard(2, 3, {"w": 1}))["w"].view(torch.uint8), packed[:, 4:])
    for index in (np.s_[:, 1:3], np.s_[:, ::2], np.s_[0, 0]):
        with fails("invalid_argument", "F4", "multiples of 2"):
            checkpoint["w"][index]
    # Rank 0's own part is whole bytes, but it must not go on without the others.
    with fails("invalid_argument", "F4"):
        checkpoint.load(shard=Shard(0, 7, {"w": 1}))


def test_a_part_of_a_gguf_quant_has_the_values_of_that_part(tmp_path):
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32), kind)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    checkpoint = weightlift.open(tmp_path / "model.gguf", framework="numpy")
    assert np.array_equal(gguf.dequantize(checkpoint["w"][2:5, 32:96], kind), gguf.dequantize(blocks, kind)[2:5, 32:96])
    with fails("invalid_argument", "blocks of 32"):
        checkpoint["w"][:, :16]


def ints(*shape):
    return noise(*shape, dtype=torch.int32)


def fp8(*shape):
    return noise(*shape, dtype=torch.float8_e4m3fn)


GPTQ = {"p.qweight": ints(64, 48), "p.qzeros": ints(4, 6), "p.scales": noise(4, 48), "p.g_idx": ints(512)}
AWQ = {"p.qweight": ints(512, 6), "p.qzeros": ints(4, 6), "p.scales": noise(4, 48)}
BLOCKS = {"p.weight": fp8(512, 200), "p.weight_scale_inv": noise(4, 2)}
CHANNELS = {"p.weight": fp8(10, 10), "p.weight_scale": noise(10, 1), "p.input_scale": noise()}


@pytest.mark.parametrize(
    ("tensors", "dims", "valid", "invalid"),
    [
        (GPTQ, {"*": 0}, [2, 4], [3, 8]),
        (GPTQ, {"*": 1, "*.g_idx": None}, [2, 3, 6], [4, 5]),
        (GPTQ, {"*.qweight": 0, "*.g_idx": 0}, [2, 4], [8]),
        (GPTQ, {"*": 0, "*.qweight": 1}, [], [2]),
        (AWQ, {"*": 0}, [2, 4], [3, 8]),
        (AWQ, {"*": 1}, [2, 3, 6], [4]),
        (BLOCKS, {"*": 0}, [2, 4], [3, 8]),
        (BLOCKS, {"*.weight": 0}, [2, 4], [3, 8]),
        (BLOCKS, {"*": 1}, [1], [2]),
        (CHANNELS, {"*": 0}, [3, 4], []),
        (CHANNELS, {"*": 1}, [3, 4], []),
    ],
)
def test_a_quantised_weight_is_cut_only_in_step_with_its_scales(save, tensors, dims, valid, invalid):
    checkpoint = weightlift.open(save(tensors))
    for world_size in valid:
        parts = [checkpoint.load(shard=Shard(rank, world_size, dims)) for rank in range(world_size)]
        for name, whole in tensors.items():
            assert all(part[name].numel() for part in parts)
            dim = next((dim for dim, size in enumerate(whole.shape) if parts[0][name].shape[dim] != size), None)
            joined = parts[-1][name] if dim is None else torch.cat([part[name] for part in parts], dim)
            assert_same({name: joined}, {name: whole})
    for world_size in invalid:
        with fails("invalid_argument", "cannot cut `p.", f"in {world_size}"):
            checkpoint.load(shard=Shard(0, world_size, dims))
