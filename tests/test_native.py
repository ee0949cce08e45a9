"""The native module refuses a call that would reach memory which it was not given."""

import gc

import numpy as np
import pytest
from safetensors.numpy import save_file

import weightlift
from weightlift._requests import Destination


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"a": np.full(8, 1, "u1"), "b": np.full(8, 2, "u1")}, tmp_path / "model.safetensors")
    with weightlift.open(tmp_path) as opened:
        yield opened


def read_into(checkpoint, **destinations):
    checkpoint._native.read_into(list(destinations.items()), checkpoint._request({}))


def test_destinations_may_share_an_array(checkpoint):
    array = np.zeros(17, "u1")
    read_into(checkpoint, a=Destination(array, 9, 8), b=Destination(array, 1, 8))
    assert array.tolist() == [0, *[2] * 8, *[1] * 8]


@pytest.mark.parametrize(
    ("second", "refusal"),
    [
        (lambda array: Destination(array, 9, 8), "past the end"),
        (lambda array: Destination(array, 2**64 - 1, 8), "past the end"),
        (lambda array: Destination(array[7:], 0, 8), "overlap"),
        (lambda array: Destination(np.zeros(16, "u1")[::2], 0, 8), "contiguous"),
        (lambda array: Destination(np.zeros(8, "u2"), 0, 8), "bytes"),
        (lambda array: Destination(np.frombuffer(bytes(8), "u1"), 0, 8), "readonly"),
        (lambda array: Destination(array.ctypes.data, 8, 8), "__dlpack__"),
    ],
)
def test_a_destination_must_be_writable_memory_of_its_own(checkpoint, second, refusal):
    array = np.zeros(16, "u1")
    with pytest.raises((ValueError, BufferError, AttributeError), match=refusal):
        read_into(checkpoint, a=Destination(array, 0, 8), b=second(array))
    assert not array.any()


def test_a_buffer_is_given_away_once_and_at_its_own_size(checkpoint):
    first, second = checkpoint._native.load(checkpoint._request({}))
    array = np.asarray(first.take_array(1)).view("u1")
    with pytest.raises(ValueError, match="handed to a framework"):
        first.take_dlpack(1, 8)
    with pytest.raises(ValueError, match="do not have 4 bytes"):
        second.take_dlpack(1, 32)
    del first, second
    gc.collect()
    assert array.tolist() == [1] * 8
