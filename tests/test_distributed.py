"""`weightlift.distributed`, on real gloo jobs."""

import os
import random
import signal

import pytest
import ranks
import torch
import torch.distributed as dist
from big import flip, write_sums
from safetensors.torch import load_file, save_file
from support import assert_same, fails, noise

import weightlift
from weightlift._distributed import exchange

DIMS = {"*.rows": 0, "*.columns": 1, "*.last": -1}


def part(name, tensor, rank, size, dims=DIMS):
    dim = dims.get(f"*.{name.rpartition('.')[2]}")
    return tensor if dim is None or not tensor.dim() else tensor.tensor_split(size, dim)[rank]


def parts(path, rank, size):
    return {name: part(name, tensor, rank, size) for name, tensor in load_file(path).items()}


@pytest.fixture
def path(tmp_path):
    """24 MiB, with rows that a rank reads itself, and rows and columns that are exchanged."""
    shapes = {"a.rows": (2049, 1024), "b.columns": (1500, 1027), "c.whole": (999, 1000), "d.last": (9, 300, 501)}
    shapes |= {f"e{n}.rows": (17, 100) for n in range(100)}
    tensors = {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def in_small_rounds(size=1 << 20):
    exchange.round_size = lambda _: size


def loads_its_parts(rank, source, path):
    in_small_rounds()
    found = weightlift.distributed.load(source, DIMS)
    assert_same(found, parts(path, rank, 4))
    assert list(found) == list(weightlift.open(path))


def test_four_ranks_get_their_parts_and_fetch_each_byte_once(path, files, tmp_path):
    ranks.run(tmp_path, 4, loads_its_parts, f"{files.url}/{path.name}", path)
    assert 0.95 < sum(files.asked()) / path.stat().st_size < 1.05


def meets_a_wrong_bit(rank, source):
    in_small_rounds()
    with pytest.raises(weightlift.Error, match="does not match its hash") as caught:
        weightlift.distributed.load(source, DIMS)
    return caught.value.code


def test_a_file_with_a_hash_is_checked_and_still_fetched_once(path, files, tmp_path):
    write_sums(tmp_path)
    ranks.run(tmp_path, 4, loads_its_parts, f"{files.url}/{path.name}", path)
    assert 0.95 < sum(files.asked()) / path.stat().st_size < 1.05
    flip(path, 5 << 20)
    assert ranks.run(tmp_path, 3, meets_a_wrong_bit, f"{files.url}/{path.name}") == ["corrupt", *["peer_failed"] * 2]


def loads_odd_shapes(rank, paths):
    for seed, path in enumerate(paths):
        in_small_rounds(random.Random(seed).choice([1, 50, 3000]))
        chosen = {name for name in weightlift.open(path) if random.Random(f"{seed}{rank}{name}").random() < 0.7}
        expected = {name: tensor for name, tensor in parts(path, rank, 3).items() if name in chosen or seed % 2}
        expected = {name: t.to(torch.bfloat16) if t.dtype == torch.float32 else t for name, t in expected.items()}
        select = None if seed % 2 else chosen.__contains__
        assert_same(weightlift.distributed.load(path, DIMS, select=select, dtype="bfloat16"), expected)


@pytest.mark.filterwarnings("ignore:no tensor matches")
@pytest.mark.parametrize("hashed", [False, True])
def test_any_shapes_cuts_and_selections_come_out_right(tmp_path, hashed):
    rng, paths = random.Random(0), [tmp_path / f"{number}.safetensors" for number in range(12)]
    for path in paths:
        tensors = {}
        for number in range(14):
            kind = rng.choice(["rows", "columns", "last", "whole"])
            shape = [rng.choice([0, *[1, 2, 3, 7, 12] * 3]) for _ in range(rng.randint(2 * (kind == "columns"), 4))]
            values = torch.randn(shape, generator=torch.Generator().manual_seed(number)) * 100
            tensors[f"{number}.{kind}"] = values.to(rng.choice([torch.float32, torch.int64, torch.int8]))
        save_file(tensors, path)
    if hashed:
        write_sums(tmp_path)
    ranks.run(tmp_path, 3, loads_odd_shapes, paths)


def loads_packed(rank, path):
    in_small_rounds(10)
    found = weightlift.distributed.load(path, DIMS)
    for name, tensor in load_file(path).items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), part(name, tensor.view(torch.uint8), rank, 2))


def test_packed_tensors_are_exchanged_in_whole_bytes(tmp_path):
    shapes = {"a.rows": (5, 4), "b.columns": (5, 4), "c.last": (6,), "d.whole": (3,), "e.columns": (1, 8)}
    tensors = {name: noise(*shape, dtype=torch.uint8).view(torch.float4_e2m1fn_x2) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    ranks.run(tmp_path, 2, loads_packed, tmp_path / "model.safetensors")


def loads_in_a_group(rank, path):
    group = dist.new_group([1, 2])
    if rank == 0:
        with fails("invalid_argument", "not in `group`"):
            weightlift.distributed.load(path, DIMS, group)
    else:
        assert_same(weightlift.distributed.load(path, DIMS, group), parts(path, rank - 1, 2))


def test_ranks_count_within_their_group(path, tmp_path):
    ranks.run(tmp_path, 3, loads_in_a_group, path)


def outcome(work):
    try:
        work()
    except Exception as error:
        return getattr(error, "code", type(error).__name__), str(error)


def fails_in_each_way(rank, path, copy):
    def stream(source=path, dims=DIMS, **options):
        return weightlift.distributed.stream(source, dims, **options)

    def replaced():
        pairs = stream(copy if rank == 1 else path, memory_limit=1)
        next(pairs)
        if rank == 1:
            os.truncate(copy, 1000)
        list(pairs)

    def abandoned():
        for count, _ in enumerate(stream()):
            if rank == 1 and count == 1:
                break

    in_small_rounds()
    ways = {
        "absent": lambda: list(stream(path.with_name("absent") if rank == 1 else path)),
        "misspelt": lambda: list(stream(**{"verfiy": True} if rank == 1 else {})),
        "other cuts": lambda: list(stream(dims={} if rank == 1 else DIMS)),
        "replaced": replaced,
        "abandoned": abandoned,
        "never begun": lambda: stream().close() if rank == 1 else list(stream()),
    }
    outcomes = {name: outcome(way) for name, way in ways.items()}
    assert_same(dict(stream()), parts(path, rank, 3))
    return outcomes


def test_one_ranks_failure_is_raised_on_all_with_its_cause_and_the_group_goes_on(path, tmp_path):
    (copy := tmp_path / "copy.safetensors").write_bytes(path.read_bytes())
    first, failed, last = ranks.run(tmp_path, 3, fails_in_each_way, path, copy)
    assert first == last
    for way, own, code, cause in [
        ("absent", "not_found", "peer_failed", "rank 1: [not_found]"),
        ("misspelt", "TypeError", "peer_failed", "verfiy"),
        ("other cuts", "mismatch", "mismatch", "rank 1 would load other"),
        ("replaced", "changed", "peer_failed", "copy.safetensors"),
        ("abandoned", None, "peer_failed", "closed before the end"),
        ("never begun", None, "peer_failed", "closed before the end"),
    ]:
        assert (failed[way] and failed[way][0], first[way][0]) == (own, code), way
        assert cause in first[way][1], way


def opens_in_turn(rank, url, path):
    if rank == 1:
        dist.barrier()
        os.utime(path, (1, 1))
    else:
        describe = exchange._describe
        exchange._describe = lambda checkpoint: (describe(checkpoint), dist.barrier())[0]
    return outcome(lambda: weightlift.distributed.load(url, DIMS))[0]


def test_ranks_that_found_different_versions_mix_no_bytes(path, files, tmp_path):
    assert ranks.run(tmp_path, 2, opens_in_turn, f"{files.url}/{path.name}", path) == ["changed"] * 2


def dies(rank, path, victim, after):
    def load():
        for count, _ in enumerate(weightlift.distributed.stream(path, DIMS)):
            if (rank, count) == (victim, after):
                os.kill(os.getpid(), signal.SIGKILL)

    in_small_rounds()
    return outcome(load)[0]


@pytest.mark.parametrize(("victim", "after"), [(0, 0), (2, 1), (3, 2)])
def test_when_a_rank_dies_the_others_raise(path, tmp_path, victim, after):
    expected = [ranks.DIED if rank == victim else "peer_failed" for rank in range(4)]
    assert ranks.run(tmp_path, 4, dies, path, victim, after) == expected


def test_without_a_process_group_it_says_so(path):
    with fails("invalid_argument", "init_process_group"):
        weightlift.distributed.load(path)
