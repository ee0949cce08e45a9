"""An engine's loading code leaves a model the same with placeholders as with real tensors, and reads only its share."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import ranks
import torch
import torch.distributed as dist
from big import flip, write_sums
from safetensors.torch import load_file, save_file
from support import assert_same, fails

import weightlift
from weightlift._deferred import recorder
from weightlift._deferred.reads import CollectiveReader


def deferred(source, load_weights, group=None, **options):
    """What `load_weights` returns, and the bytes that were read for it."""
    with weightlift.open(source, **options) as checkpoint:
        reader = CollectiveReader([checkpoint], group, None, None)
        sources = ((each.array.name, each) for each in reader.sources(checkpoint))
        return recorder.load(load_weights, sources, reader), reader.bytes_taken.total()


def assert_as_eager(path, load_weights, source=None, group=None, eager=load_file):
    found, taken = deferred(source or path, load_weights, group)
    with weightlift.open(path) as checkpoint:
        tensors = eager(path)
        assert_same(found, load_weights((name, tensors[name]) for name in checkpoint))
    return taken


def save(folder, count=6, shape=(512, 256)):
    torch.manual_seed(0)
    save_file({f"layers.{n}.weight": torch.randn(shape) for n in range(count)}, folder / "model.safetensors")
    return folder / "model.safetensors"


def some_view(tensor, rng):
    for _ in range(rng.randint(0, 4)):
        dim = rng.randrange(tensor.dim()) if tensor.dim() else None
        if dim is None or not tensor.numel():
            break
        start = rng.randrange(size := tensor.shape[dim])
        has_dense_rows = tensor.shape[-1] > 1 and tensor.stride(-1) == 1
        tensor = rng.choice(
            [
                tensor.narrow(dim, start, rng.randint(0, size - start)),
                tensor[(slice(None),) * dim + (slice(start, None, rng.randint(1, 3)),)],
                tensor.select(dim, start),
                tensor.transpose(dim, 0),
                tensor.unsqueeze(dim),
                tensor.reshape(-1) if tensor.is_contiguous() else tensor,
                tensor.unflatten(dim, (2, -1)) if size % 2 == 0 else tensor,
                tensor.diagonal() if tensor.dim() > 1 else tensor,
                tensor.view(torch.int32) if tensor.dtype == torch.float32 else tensor,
                tensor.view(torch.int16) if has_dense_rows and tensor.dtype == torch.float32 else tensor,
            ]
        )
    return tensor


def random_loader(seed):
    def load_weights(weights):
        rng, state, shared = random.Random(seed), {}, torch.zeros(6000)
        for name, tensor in weights:
            for use in range(rng.randint(0, 3)):
                value = some_view(tensor, rng)
                value = rng.choice([lambda t: t] * 4 + [torch.Tensor.contiguous, lambda t: some_view(t * 2, rng)])(
                    value
                )
                if rng.random() < 0.3:
                    shared.narrow(0, rng.randrange(300), value.numel()).view(value.shape).copy_(value)
                    shared[rng.randrange(300) :][:5] = 7
                else:
                    state[f"{name}{use}"] = torch.zeros(value.shape, dtype=rng.choice([value.dtype, torch.float64]))
                    state[f"{name}{use}"].data.copy_(value)
        return state | {"shared": shared}

    return load_weights


def save_odd_shapes(path, seed):
    rng = random.Random(seed)
    shapes = [[rng.choice([1, 2, 3, 4, 6, 7]) for _ in range(rng.randint(0, 4))] for _ in range(20)] + [[0, 3]]
    tensors = {
        f"t{n}": torch.randn(shape, generator=torch.Generator().manual_seed(n)) for n, shape in enumerate(shapes)
    }
    save_file(tensors, path)
    return path


@pytest.mark.parametrize("seed", range(10))
def test_any_views_and_overlapping_writes_come_out_right(tmp_path, seed):
    assert_as_eager(save_odd_shapes(tmp_path / "model.safetensors", seed), random_loader(seed))


def test_slices_of_a_tensor_that_is_stored_transposed_keep_their_places(tmp_path):
    torch.save({"weight": torch.randn(8, 8).t()}, path := tmp_path / "model.pt")

    def load_weights(weights):
        [(_, tensor)] = weights
        return {str(at): torch.empty(2, 2).copy_(tensor[at[0] :, at[1] :][:2, :2]) for at in [(0, 6), (6, 0), (3, 3)]}

    assert assert_as_eager(path, load_weights, eager=torch.load) == 3 * 16


def copying(take):
    def load_weights(weights):
        state = {}
        for name, tensor in weights:
            state[name] = torch.zeros((part := take(tensor)).shape, dtype=part.dtype)
            state[name].copy_(part)
        return state

    return load_weights


def takes_the_last_of_a_list(weights):
    name, tensor = sorted(weights, key=lambda pair: pair[0])[-1]
    return {name: torch.zeros(256, 256).copy_(tensor[256:])}


def reads_each_parameter_back(weights):
    state = {}
    for name, tensor in weights:
        state[name] = torch.nn.Parameter(torch.zeros(256, 256), requires_grad=False)
        state[name].copy_(tensor[256:])
        state[name].data.copy_(-torch.exp(state[name]))
    return state


def keeps_the_tensors(weights):
    state = {name: torch.nn.Parameter(torch.zeros(1), requires_grad=False) for name, _ in [next(weights)]}
    for index, (name, tensor) in enumerate(weights):
        state[name] = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        state[name].data = tensor.t() if index % 2 else tensor + 1
    return state


def fuses_pairs(weights):
    pairs = zip(weights, weights, strict=True)
    return {name: torch.zeros(512, 256).copy_(torch.cat([a[:256], b[:256]])) for (name, a), (_, b) in pairs}


def in_inference_mode(weights):
    with torch.inference_mode():
        return copying(lambda tensor: tensor[:, :128].reshape(-1).contiguous().to(torch.float16))(weights)


def repacks_through_a_pointer_at_the_end(weights):
    state = copying(lambda tensor: tensor[:256])(weights)
    return {name: torch.tensor(ctypes.c_float.from_address(each.data_ptr()).value) for name, each in state.items()}


@pytest.mark.parametrize(
    ("load_weights", "share"),
    [
        (copying(lambda tensor: tensor.narrow(0, 128, 128)), 1 / 4),
        (copying(lambda tensor: tensor.narrow(1, 128, 128).t()), 1 / 2),
        (copying(lambda tensor: tensor.view(4, 128, 256)[1, :, :64].bfloat16()), 1 / 16),
        (copying(lambda tensor: tensor.t().contiguous()[:128]), 1),
        (copying(lambda tensor: tensor[:256] * tensor[0, 0].item()), 1),
        (copying(lambda tensor: tensor.mul_(2)[:256]), 1),
        (copying(lambda tensor: torch.from_numpy(tensor.numpy()[:256] + 1)), 1),
        (copying(lambda tensor: torch.tensor(tensor[3].tolist())), 1),
        (copying(lambda tensor: tensor[tensor[:, 0] > 0]), None),
        (takes_the_last_of_a_list, 1 / 12),
        (reads_each_parameter_back, 1 / 2),
        (keeps_the_tensors, 5 / 6),
        (fuses_pairs, 1 / 2),
        (in_inference_mode, 1 / 2),
        (repacks_through_a_pointer_at_the_end, 1 / 2),
    ],
)
def test_what_loaders_do_comes_out_right_and_reads_no_more_than_it_must(tmp_path, load_weights, share):
    taken = assert_as_eager(save(tmp_path), load_weights)
    assert share is None or taken == round(share * 6 * 512 * 256 * 4)


def test_scales_that_a_loader_looks_at_are_read_together(tmp_path, files):
    save_file({f"experts.{n}.scale": torch.tensor(float(n)) for n in range(200)}, tmp_path / "model.safetensors")
    found, _ = deferred(f"{files.url}/model.safetensors", lambda weights: sum(float(each) for _, each in weights))
    assert found == sum(range(200)) and len(files.asked()) < 10


def test_a_copy_of_the_wrong_shape_fails_where_the_loader_makes_it(tmp_path):
    def load_weights(weights):
        with pytest.raises(RuntimeError, match="must match the size"):
            torch.zeros(3, 3).copy_(next(weights)[1])

    deferred(save(tmp_path), load_weights)


def unseen(work):
    """Runs it where no mode of torch's sees it, as an extension's code runs."""
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(work).result()


def test_memory_that_is_used_unseen_before_it_is_filled_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="whole_tensors"):
        deferred(save(tmp_path), lambda weights: unseen(next(weights)[1].sum))
    with fails("unsupported", "used a tensor's memory directly"):
        deferred(save(tmp_path), lambda weights: unseen(torch.zeros(512, 256).copy_(next(weights)[1]).data_ptr))


def loads_at_random(rank, paths, url):
    for seed, path in enumerate(paths):
        assert_as_eager(path, random_loader(f"{seed}{rank}"), f"{url}/{path.name}", dist.group.WORLD)


@pytest.mark.parametrize("hashed", [False, True])
def test_ranks_that_take_any_slices_get_them_through_the_exchange(tmp_path, files, hashed):
    paths = [save_odd_shapes(tmp_path / f"{seed}.safetensors", seed) for seed in range(4)]
    if hashed:
        write_sums(tmp_path)
    ranks.run(tmp_path, 3, loads_at_random, paths, files.url)


def loads_rows_columns_and_stages(rank, path, source):
    def load_weights(weights):
        state = {}
        for index, (name, tensor) in enumerate(weights):
            if index // 3 == rank // 2:
                state |= copying(lambda whole, dim=index % 2: whole.chunk(2, dim)[rank % 2])([(name, tensor)])
        # Only one rank needs its values before the end.
        return state if rank else {name: each + 0 for name, each in state.items()}

    return assert_as_eager(path, load_weights, source, dist.group.WORLD)


@pytest.mark.parametrize("hashed", [False, True])
def test_the_store_sends_each_byte_once_to_tensor_and_pipeline_ranks(tmp_path, files, hashed):
    size = (path := save(tmp_path, shape=(1024, 1024))).stat().st_size
    if hashed:
        write_sums(tmp_path)
    taken = ranks.run(tmp_path, 4, loads_rows_columns_and_stages, path, f"{files.url}/{path.name}")
    assert taken == [6 << 20] * 4 and 0.99 < sum(files.asked()) / size < 1.05


def ranks_force_reads_at_different_times(rank, path, source):
    loaders = [reads_each_parameter_back, takes_the_last_of_a_list, lambda weights: {}]
    assert_as_eager(path, loaders[rank], source, dist.group.WORLD)


def test_ranks_may_need_their_values_at_different_times(tmp_path, files):
    ranks.run(tmp_path, 3, ranks_force_reads_at_different_times, save(tmp_path), f"{files.url}/model.safetensors")


def outcome_of(rank, source, fails_on):
    def load_weights(weights):
        if rank == fails_on:
            raise KeyError("an unknown name")
        return copying(lambda tensor: tensor.chunk(2)[rank])(weights)

    with pytest.raises((weightlift.Error, KeyError)) as caught:
        deferred(source, load_weights, dist.group.WORLD)
    return getattr(caught.value, "code", "KeyError")


@pytest.mark.parametrize("is_local", [False, True])
def test_a_wrong_bit_or_a_failed_rank_ends_the_load_on_every_rank(tmp_path, files, is_local):
    path = save(tmp_path)
    source = path if is_local else f"{files.url}/{path.name}"
    assert ranks.run(tmp_path, 2, outcome_of, source, 1) == ["peer_failed", "KeyError"]
    write_sums(tmp_path)
    flip(path, path.stat().st_size - 9)
    assert ranks.run(tmp_path, 2, outcome_of, source, None) == ["corrupt", "peer_failed"]
