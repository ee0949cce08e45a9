"""A web server that gives neither an ETag nor a date."""

import itertools
import threading

import numpy as np
import pytest
from big import MIB
from safetensors.numpy import save
from servers import Server, ranged
from support import command, fails

import weightlift

SIZES = {"a": 24 * MIB, "b": 100, "c": 16 * MIB}


def version(value, names=SIZES):
    return save({name: np.full(size, value, np.uint8) for name, size in zip(names, SIZES.values(), strict=True)})


def is_long(request):
    return bool(request.range) and len(request.range) > MIB


@pytest.fixture
def server(serve):
    """Its file is the first of `versions` until that is removed."""
    server = serve(Server())
    server.versions, server.source = [version(1), version(2)], f"{server.url}/model.safetensors"

    def answer(request, _):
        content = server.versions[0]
        return ranged(request, len(content), lambda start, stop: content[start:stop], {})

    server.hook(answer, when=lambda request: request.path == "/model.safetensors")
    return server


def values(pairs):
    return {int(value) for _, array in pairs for value in (array.min(), array.max())}


@pytest.mark.parametrize("limit", [None, MIB])
def test_a_file_that_is_replaced_during_a_load_is_not_torn(server, limit):
    server.hook(lambda *_: server.versions.pop(0) and None, when=is_long, times=1)
    assert values(weightlift.stream(server.source, framework="numpy", memory_limit=limit)) == {1}
    assert sum(map(is_long, server.log)) == 1


def test_a_pull_is_not_torn_either(server, tmp_path):
    server.hook(lambda *_: server.versions.pop(0) and None, when=is_long, times=1)
    command("pull", server.source, tmp_path, check=True)
    assert (tmp_path / "model.safetensors").read_bytes() == version(1)


def test_a_broken_connection_is_resumed_only_with_the_same_bytes(server):
    server.cut(when=is_long, times=1)
    assert values(weightlift.load(server.source, framework="numpy").items()) == {1}
    server.versions[1] = version(1)[:MIB] + version(2)[MIB:]
    server.cut(when=is_long, times=1)
    server.hook(lambda *_: server.versions.pop(0) and None, when=is_long, times=1)
    with fails("changed"):
        weightlift.load(server.source, framework="numpy")


def test_the_header_must_be_the_one_that_was_opened(server):
    server.versions[1] = version(1, "xyz")
    with weightlift.open(server.source, framework="numpy") as checkpoint:
        assert checkpoint["a"][:4].tolist() == [1] * 4
        server.versions.pop(0)
        for read in (checkpoint.load, lambda: checkpoint["a"][:4]):
            with fails("changed"):
                read()


def test_two_streams_of_one_checkpoint_each_read_the_file_once(server):
    with weightlift.open(server.source, framework="numpy", memory_limit=MIB) as checkpoint:
        in_turn = itertools.chain.from_iterable(zip(checkpoint.stream(), checkpoint.stream(), strict=True))
        assert values(in_turn) == {1}
    assert server.bytes_sent < 2.1 * len(version(1))


@pytest.mark.parametrize("order", [range(40), range(39, -1, -1), [7 * n % 40 for n in range(40)]])
def test_tensors_that_are_read_one_by_one_do_not_each_cost_the_file(server, order):
    server.versions[0] = save({f"{n:02}": np.full(MIB // 4, n, np.uint8) for n in range(40)})
    with weightlift.open(server.source, framework="numpy") as checkpoint:
        for n in order:
            assert values([(n, checkpoint[f"{n:02}"][...])]) == {n}
    assert server.bytes_sent < 2.5 * len(server.versions[0])


def test_bytes_that_are_read_again_must_be_the_same(server):
    server.versions[1] = version(1)[: 2 * MIB] + version(2)[2 * MIB :]
    with weightlift.open(server.source, framework="numpy") as checkpoint:
        assert checkpoint["b"][:1].tolist() == [1]
        server.versions.pop(0)
        assert checkpoint["c"][-1:].tolist() == [1]
        with fails("changed"):
            checkpoint["a"][3 * MIB : 3 * MIB + 4]


def test_a_server_that_sends_one_reply_at_a_time_is_not_kept_waiting(server):
    handler, turn = server._listener.RequestHandlerClass, threading.Lock()

    class InTurn(handler):
        def do_GET(self):
            with turn:
                super().do_GET()

    server._listener.RequestHandlerClass = InTurn
    with weightlift.open(server.source, framework="numpy") as checkpoint:
        assert checkpoint["a"][2 * MIB] == checkpoint["a"][0] == checkpoint["c"][0] == 1
