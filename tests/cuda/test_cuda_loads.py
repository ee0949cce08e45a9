"""The bytes that reach a GPU. Each test runs on the stand-in, and on a real GPU where there is one."""

import os
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from formats import flip, tied_model
from on_gpu import MIB, assert_arrives, save
from servers import FileServer
from support import assert_same, command, eventually, fails

import weightlift
from weightlift import _cuda
from weightlift._deferred import local_reads, recorder
from weightlift._deferred.program import Slice, SourceTensor, Write
from weightlift._deferred.reads import CollectiveReader
from weightlift._deferred.replay import DirectTarget, Read
from weightlift._deferred.views import View, enclosing_box
from weightlift._plugin import whole_tensors
from weightlift._plugin.settings import Settings


@pytest.mark.parametrize("limit", [None, 1, 3 * MIB])
@pytest.mark.parametrize("cached", [True, False])
def test_load_and_stream_equal_safetensors(gpu, tmp_path, limit, cached):
    expected = save(tmp_path, cached=cached)
    options = {"device": "cuda:0", "memory_limit": limit, "gds": "off"}
    assert_arrives(weightlift.stream(tmp_path, **options), expected)
    assert_arrives(weightlift.load(tmp_path, **options), expected)


def test_a_remote_model_arrives_through_faults_and_then_from_the_cache(gpu, tmp_path):
    expected, server = save(tmp_path), FileServer(tmp_path)
    server.cut(when=lambda request: request.range and request.range.start > MIB, times=2)
    for is_cached in (False, True):
        with weightlift.open(f"{server.url}/model.safetensors", cache_dir=tmp_path / "cache") as checkpoint:
            assert_arrives(checkpoint.load(device="cuda"), expected)
            assert (checkpoint.report.bytes_cached > 8 * MIB) == is_cached
            assert (checkpoint.report.tensors, checkpoint.report.bytes_gds) == (len(expected), 0)


@pytest.mark.parametrize("limit", [None, MIB])
def test_slices_shares_and_conversions(gpu, tmp_path, limit):
    expected = save(tmp_path)
    with weightlift.open(tmp_path, device=torch.device("cuda", 0), memory_limit=limit) as checkpoint:
        for index in (slice(3, 900), (slice(None), slice(100, 700)), (slice(1, None, 3), slice(0, None, 2)), 5):
            assert_arrives({"part": checkpoint["large.0"][index]}, {"part": expected["large.0"][index]})
        for dim in (0, 1):
            parts = {name: expected[name].tensor_split(3, dim)[1] for name in ("large.0", "large.1")}
            assert_arrives(checkpoint.load(select="large.*", shard=weightlift.Shard(1, 3, {"large.*": dim})), parts)
    floats = {"wide": torch.randn(1500, 1001), "narrow": torch.randn(1500, 1001).half(), "whole": torch.arange(5)}
    torch.save(floats, tmp_path / "floats.pt")
    for dtype in (torch.bfloat16, torch.float32):
        converted = {
            name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in floats.items()
        }
        assert_arrives(weightlift.load(tmp_path / "floats.pt", device=0, dtype=dtype, memory_limit=limit), converted)


def test_tied_strided_and_hashed_tensors_of_other_formats(gpu, tmp_path):
    from tensorizer import TensorSerializer

    large = torch.randn(900, 700)
    state = {**tied_model().state_dict(), "large": large, "turned": large.T, "again": large}
    torch.save(state, tmp_path / "model.pt")
    assert_arrives(weightlift.stream(tmp_path / "model.pt", device="cuda:0", memory_limit=MIB), state)
    writer = TensorSerializer(tmp_path / "model.tensors")
    writer.write_state_dict(state := {"large": large, "small": large[0].clone()})
    writer.close()
    for verify in (False, True):
        found = weightlift.load(tmp_path / "model.tensors", device="cuda:0", memory_limit=MIB, verify=verify)
        assert_arrives(found, state)


def test_verify_notices_a_flipped_bit(gpu, tmp_path):
    expected = save(tmp_path)
    command("pull", tmp_path / "model.safetensors", tmp_path / "copy", check=True)
    with weightlift.open(tmp_path / "copy", device="cuda:0", verify=True) as checkpoint:
        assert_arrives(checkpoint.load(), expected)
        assert checkpoint.report.verified
    flip(tmp_path / "copy/model.safetensors", 3 * MIB)
    with fails("corrupt", "model.safetensors"):
        weightlift.load(tmp_path / "copy", device="cuda:0", verify=True)


def test_blocks_are_verified_by_default_on_the_way_to_a_gpu(gpu, tmp_path):
    expected = save(tmp_path)
    command("pull", tmp_path / "model.safetensors", tmp_path / "copy", check=True)
    for name in (".weightlift-pull.json", "SHA256SUMS"):
        (tmp_path / "copy" / name).unlink()
    with weightlift.open(tmp_path / "copy", device="cuda:0", memory_limit=MIB) as checkpoint:
        assert_arrives(checkpoint.load(), expected)
        assert checkpoint.report.verified
    flip(tmp_path / "copy/model.safetensors", 3 * MIB)
    with fails("corrupt", "weightlift.json"):
        weightlift.load(tmp_path / "copy", device="cuda:0")


def test_load_into_fills_rows_columns_and_the_host_in_one_call(gpu, tmp_path):
    expected = save(tmp_path)
    rows = [len(expected[f"large.{n}"]) for n in range(2)]
    fused, wide = torch.empty(sum(rows), 1023, device="cuda:0"), torch.empty(3, 20, device="cuda:0")
    targets = {"large.0": fused[: rows[0]], "large.1": fused[rows[0] :], "small.2": wide[:, 4:11]}
    targets["bytes"] = torch.empty_like(expected["bytes"])
    weightlift.load_into(targets, tmp_path, strict=False)
    expected["small.2"] = expected["small.2"].float()
    assert_same({name: tensor.cpu() for name, tensor in targets.items()}, {name: expected[name] for name in targets})
    assert gpu is None or gpu.copied_bytes == fused.nbytes


def test_distributed_loads_to_the_callers_device(gpu, tmp_path):
    expected = save(tmp_path)
    dist.init_process_group("gloo" if gpu else "nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    assert_arrives(weightlift.distributed.load(tmp_path, {"large.*": 1}, device="cuda:0"), expected)
    dist.destroy_process_group()


def test_vllm_gets_tensors_on_the_gpu_unless_it_lacks_room(gpu, tmp_path):
    expected, one_rank = save(tmp_path, cached=False), SimpleNamespace(world_size=1)
    with weightlift.open(tmp_path) as checkpoint:
        assert_arrives(whole_tensors.stream(checkpoint, Settings.read({}, None), one_rank, 0), expected)
        assert checkpoint.report.bytes_gds == 0
        if gpu:
            assert (gpu.device_bytes, gpu.sessions) == (0, 0)
            os.environ["STAND_IN_MEMORY"] = str(30 * MIB)
            assert_same(found := dict(whole_tensors.stream(checkpoint, Settings.read({}, None), one_rank, 0)), expected)
            assert {tensor.device.type for tensor in found.values()} == {"cpu"}
        else:
            assert torch.cuda.memory_allocated() == 0


def test_a_vllm_model_that_keeps_its_tensors_gets_the_rest_on_the_host(stand_in, tmp_path):
    expected, one_rank = save(tmp_path, mebibytes=[2] * 20), SimpleNamespace(world_size=1)
    os.environ["STAND_IN_MEMORY"], _cuda.AHEAD_ON_GPU = str(30 * MIB), 4 * MIB
    with weightlift.open(tmp_path) as checkpoint:
        pairs = list(whole_tensors.stream(checkpoint, Settings.read({}, None), one_rank, 0))
    assert len(pairs) == len(expected) and {tensor.device.type for _, tensor in pairs} == {"cuda", "cpu"}
    assert_same({name: tensor.cpu() for name, tensor in pairs}, expected)


def test_a_ranks_slices_land_in_its_parameters_or_where_they_are_needed(gpu, tmp_path):
    expected, device = save(tmp_path), torch.device("cuda:0")
    with weightlift.open(tmp_path) as checkpoint:
        sources = {name: SourceTensor(checkpoint, array) for name, array in checkpoint._arrays().items()}
        parts = {
            "large.0": expected["large.0"][100:],
            "large.1": expected["large.1"][:, 500:],
            "bytes": expected["bytes"],
        }
        slices = {name: Slice(sources[name], View.of(part), device) for name, part in parts.items()}
        slices["bytes"].device = None
        reads = [
            Read(each.source, enclosing_box(each.view, each.source.array.shape), [each], set())
            for each in slices.values()
        ]
        parameter = torch.empty(parts["large.0"].shape, device=device)
        reads[0].target = DirectTarget(parameter.untyped_storage(), Write(View.of(parameter), slices["large.0"]))
        local_reads.read(checkpoint, reads, 0, whole_files=[], shared=False)
    found = {"large.0": parameter, "large.1": slices["large.1"].value, "bytes": slices["bytes"].value}
    assert slices["large.0"].value is None and found["large.1"].device == device
    assert gpu or found["bytes"].is_cpu
    assert_same({name: each.cpu() for name, each in found.items()}, parts)


def test_an_engines_own_loading_code_fills_parameters_on_the_gpu(real, tmp_path):
    def load_weights(weights):
        state = {}
        for index, (name, tensor) in enumerate(weights):
            part = tensor.chunk(2, index % tensor.dim())[0] if tensor.dim() else tensor
            part = part.to("cuda:0").clone() if index % 5 == 0 else part
            state[name] = torch.empty(part.shape, dtype=part.dtype, device="cuda:0").copy_(part)
        return state

    expected = save(tmp_path)
    with weightlift.open(tmp_path) as checkpoint:
        reader = CollectiveReader([checkpoint], None, None, 0)
        found = recorder.load(load_weights, ((each.array.name, each) for each in reader.sources(checkpoint)), reader)
        eager = load_weights((name, expected[name]) for name in checkpoint)
    assert_arrives(found, {name: each.cpu() for name, each in eager.items()})


def test_reads_run_further_ahead_than_a_stream_beside_a_model_takes_of_the_gpu(stand_in, tmp_path):
    size = sum(each.nbytes for each in save(tmp_path, mebibytes=[2] * 20).values())
    _cuda.AHEAD_ON_GPU, server = 4 * MIB, FileServer(tmp_path)
    with weightlift.open(f"{server.url}/model.safetensors") as checkpoint:
        upload = _cuda.stream_beside_a_model(checkpoint._native, 0, checkpoint._request({}))
        with closing(_cuda.receive(upload, 0)) as pairs:
            next(pairs)
            eventually(lambda: server.bytes_sent >= size, 10)
            assert stand_in.device_bytes < size / 3


def test_gpudirect_storage_on_real_hardware(real, tmp_path):
    expected = save(tmp_path, cached=False)
    with weightlift.open(tmp_path, device="cuda:0") as checkpoint:
        assert_arrives(checkpoint.load(), expected)
        if not checkpoint.report.bytes_gds:
            pytest.skip("this machine has no GPUDirect Storage for its temporary folder")
        assert_arrives(checkpoint.load(gds="on"), expected)


def test_a_block_that_a_real_kernel_still_uses_is_not_written_early(real, tmp_path):
    expected = save(tmp_path)
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks = [torch.empty_like(tensor, device="cuda:0") for tensor in expected.values()]
        torch.cuda._sleep(1 << 30)
        for block in blocks:
            block.view(-1).view(torch.uint8).fill_(0xEE)
        del blocks, block
        assert_arrives(weightlift.load(tmp_path, device="cuda:0"), expected)


def test_a_real_gpu_that_is_full_keeps_nothing(real, tmp_path):
    save(tmp_path, [64, 64])
    torch.cuda.set_per_process_memory_fraction(100 * MIB / torch.cuda.mem_get_info()[1])
    with fails("out_of_memory", "cuda:0"):
        weightlift.load(tmp_path, device="cuda:0")
    assert torch.cuda.memory_reserved() == 0
