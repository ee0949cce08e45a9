"""Filling the caller's own tensors."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from support import assert_same, fails, noise
from torch import nn

import weightlift

W = torch.arange(12.0).reshape(3, 4) / 7


@pytest.fixture
def saved(tmp_path):
    def save(**tensors):
        save_file(tensors, path := tmp_path / "model.safetensors")
        return path

    return save


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model.register_buffer("scratch", torch.rand(2), persistent=False)
    model(torch.rand(5, 4))
    return model


def tied():
    model = nn.ModuleDict({"z_embed": nn.Embedding(3, 4), "head": nn.Linear(4, 3, bias=False)})
    model.head.weight = model.z_embed.weight
    return model


def test_a_module_is_filled_where_it_lies(saved):
    trained, model = network(1), network(2)
    addresses = [p.data_ptr() for p in model.parameters()]
    weightlift.load_into(model, saved(**trained.state_dict()))
    assert_same(model.state_dict(), trained.state_dict())
    assert [p.data_ptr() for p in model.parameters() if p.requires_grad] == addresses


def test_tensors_and_arrays_of_any_size_are_filled(saved):
    made = {"large": noise(9 << 20, dtype=torch.uint8), "half": noise(7, dtype=torch.bfloat16), "none": torch.empty(0)}
    target = {name: torch.zeros_like(tensor) for name, tensor in made.items()}
    array, scalar = np.zeros((3, 4), np.float32), np.zeros((), np.int64)
    weightlift.load_into(target | {"w": array, "n": scalar}, saved(**made, w=W, n=torch.tensor(5)))
    assert_same(target, made)
    assert (array.tolist(), scalar) == (W.tolist(), 5)


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
@pytest.mark.parametrize(
    "view",
    [lambda a: a.reshape(-1)[5:17].reshape(3, 4), lambda a: a[1:4, 2:6], lambda a: a[:4, :3].T, lambda a: a[::2, ::2]],
    ids=["contiguous", "block", "transposed", "stepped"],
)
def test_a_view_is_filled_and_its_surroundings_are_not(saved, view, wrap):
    whole, expected = np.full((2, 6, 8), -1, np.float32)
    view(expected)[...] = W.numpy()
    weightlift.load_into({"w": wrap(view(whole))}, saved(w=W))
    assert whole.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_wide_floats_are_converted_as_torch_converts_them(saved, dtype):
    weightlift.load_into(target := {"w": torch.zeros(3, 4, dtype=dtype)}, saved(w=W))
    assert_same(target, {"w": W.to(dtype)})


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(torch.int8, torch.float32), (torch.float8_e4m3fn, torch.bfloat16), (torch.float32, torch.int32)],
)
def test_other_types_are_a_mismatch(saved, stored, wanted):
    with fails("mismatch", "'w'", str(wanted)):
        weightlift.load_into({"w": torch.zeros(3, 4, dtype=wanted)}, saved(w=W.to(stored)))


def test_one_error_names_every_mismatch_before_anything_is_written(saved):
    target = {"fits": torch.zeros(3, 4), "turned": torch.zeros(4, 3), "unsaved": torch.zeros(1)}
    path = saved(fits=W, turned=W + 1, spare=W + 2)
    with fails("mismatch", "'turned' is F32 [3, 4]", "[4, 3]", "'unsaved' is not in the c", "'spare' is not in the t"):
        weightlift.load_into(target, path)
    with fails("mismatch", "turned"):
        weightlift.load_into(target, path, strict=False)
    assert not any(tensor.any() for tensor in target.values())


def test_without_strict_names_on_one_side_only_are_skipped(saved):
    target = {"w": torch.zeros(3, 4), "unsaved": torch.ones(1)}
    keys = weightlift.load_into(target, saved(w=W, spare=W + 1), strict=False)
    assert_same(target, {"w": W, "unsaved": torch.ones(1)})
    assert (keys.missing_keys, keys.unexpected_keys) == keys == (["unsaved"], ["spare"])


def test_a_load_that_matches_no_name_is_a_mismatch_even_without_strict(saved):
    with fails("mismatch", "'module.w'", "'w'", "prefix"):
        weightlift.load_into({"module.w": torch.zeros(3, 4)}, saved(w=W), strict=False)


def test_a_module_on_the_meta_device_gets_memory_and_keeps_its_ties(tmp_path):
    save_model(trained := tied(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = tied()
    model.z_embed.weight.requires_grad_(False).note = "kept"
    assert weightlift.load_into(model, path) == ([], [])
    assert_same(model.state_dict(), trained.state_dict())
    assert model.head.weight is model.z_embed.weight and isinstance(model.head.weight, nn.Parameter)
    assert (model.head.weight.requires_grad, model.head.weight.note) == (False, "kept")


def test_a_module_stays_on_the_meta_device_if_its_load_is_refused(saved):
    model = nn.Linear(4, 3, device="meta")
    with fails("mismatch", "'bias'"):
        weightlift.load_into(model, saved(weight=W))
    assert model.weight.is_meta


@pytest.mark.parametrize("as_buffer", [True, False])
def test_what_only_a_constructor_computes_cannot_be_on_the_meta_device(saved, as_buffer):
    model, table = nn.Linear(4, 3, bias=False, device="meta"), torch.ones(2, device="meta")
    if as_buffer:
        model.register_buffer("table", table, persistent=False)
    else:
        model.table = table
    with fails("invalid_argument", "'table' is on the meta device", "init_empty_weights") as caught:
        weightlift.load_into(model, saved(weight=W), strict=False)
    assert "to_empty" not in str(caught.value)


@pytest.mark.parametrize("garbage", [0.0, -3.0, 1e30, float("nan")])
def test_rotary_frequencies_that_were_never_computed_are_refused(saved, garbage):
    model = nn.Linear(4, 3, bias=False)
    model.register_buffer("inv_freq", 1e4 ** -(torch.arange(4) / 4), persistent=False)
    weightlift.load_into(model, path := saved(weight=W))
    model.inv_freq.fill_(garbage)
    with fails("invalid_argument", "'inv_freq'", "from_pretrained"):
        weightlift.load_into(model, path)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_on_the_meta_device_is_filled(saved, layer):
    trained, model = layer(4, 3, 2), layer(4, 3, 2, device="meta")
    weightlift.load_into(model, saved(**trained.state_dict()))
    assert torch.equal(model(W)[0], trained(W)[0])


class Configured(nn.Module):
    """Is built as a transformers model is."""

    _from_config, dtype = None, torch.float32

    def __init__(self, config):
        super().__init__()
        self.config, self.layers = config, tied()
        self.register_buffer("positions", torch.arange(config), persistent=False)
        self.register_buffer("table", torch.arange(config).sin(), persistent=False)
        self.register_buffer("random", torch.rand(config), persistent=False)


@pytest.mark.parametrize("name", ["positions", "table"])
def test_a_buffer_that_is_not_what_the_config_gives_is_refused(saved, name):
    model, path = nn.Sequential(Configured(5)).bfloat16().float(), saved(**{"0.layers.head.weight": W})
    before = torch.get_rng_state()
    weightlift.load_into(model, path)
    assert torch.equal(torch.get_rng_state(), before)
    getattr(model[0], name).zero_()
    with fails("invalid_argument", f"'0.{name}' differs", "init_empty_weights", "state_dict()"):
        weightlift.load_into(model, path)
    weightlift.load_into(model.state_dict(), path)


def test_a_broken_tie_is_refused_unless_the_checkpoint_has_both_names(saved):
    model = Configured(5)
    model.layers.head.weight = nn.Parameter(torch.zeros(3, 4))
    with fails("invalid_argument", "'layers.head.weight' is not tied", "tie_weights"):
        weightlift.load_into(model, saved(**{"layers.z_embed.weight": W}), strict=False)
    weightlift.load_into(model, saved(**{"layers.z_embed.weight": W, "layers.head.weight": W + 1}), strict=False)


def test_a_selection_fills_only_its_tensors(saved):
    target = {"a": torch.zeros(3, 4), "b": torch.zeros(3, 4)}
    weightlift.load_into(target, saved(a=W, b=W + 1, spare=W + 2), select="a")
    assert_same(target, {"a": W, "b": torch.zeros(3, 4)})


def test_tied_weights_need_only_one_name_and_stay_tied(tmp_path):
    trained, model = tied(), tied()
    save_model(trained, path := tmp_path / "model.safetensors")
    weightlift.load_into(model, path)
    assert model.head.weight is model.z_embed.weight
    assert_same(model.state_dict(), trained.state_dict())


def test_tied_weights_that_were_saved_apart_end_as_load_state_dict_leaves_them(saved):
    state, model, reference = {"z_embed.weight": W, "head.weight": W + 1}, tied(), tied()
    reference.load_state_dict(state)
    weightlift.load_into(model, saved(**state))
    assert_same(model.state_dict(), reference.state_dict())


def test_a_fused_tensor_and_a_part_of_it_are_both_filled(saved):
    fused = torch.zeros(3, 4)
    weightlift.load_into({"fused": fused, "row": fused[1]}, saved(fused=W, row=W[1].clone()))
    assert torch.equal(fused, W)


def test_autograd_notices_the_write(saved):
    w = torch.ones(3, 4, requires_grad=True)
    loss = (w * w).sum()
    weightlift.load_into({"w": w}, saved(w=W))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_tensors_made_in_inference_mode_are_filled(saved):
    with torch.inference_mode():
        target = {"w": torch.zeros(3, 4), "half": torch.zeros(3, 4, dtype=torch.float16)}
    weightlift.load_into(target, saved(w=W, half=W.clone()))
    assert_same(target, {"w": W, "half": W.half()})


def hooked(change):
    model = nn.Linear(3, 4, bias=False)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=change(state["weight"])))
    return model


def test_a_view_from_a_state_dict_hook_is_filled(saved):
    weightlift.load_into(model := hooked(torch.t), saved(weight=W))
    assert torch.equal(model.weight, W.T)


def test_a_copy_from_a_state_dict_hook_is_refused_since_filling_it_would_change_nothing(saved):
    with fails("invalid_argument", "'weight'", "load_state_dict"):
        weightlift.load_into(hooked(lambda weight: weight.T.contiguous()), saved(weight=W))


def freed():
    (tensor := copy.deepcopy(W)).untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: {"w": torch.empty(3, 4, device="meta")}, "no memory"),
        (lambda: {"w": nn.UninitializedParameter()}, "no memory"),
        (lambda: {"w": freed()}, "freed"),
        (lambda: {"w": W.to_sparse()}, "dense"),
        (lambda: {"w": np.frombuffer(bytes(48), np.float32).reshape(3, 4)}, "read-only"),
        (lambda: {"w": W.tolist()}, "list"),
        (lambda: [W], "dict"),
    ],
)
def test_a_target_that_cannot_be_written_is_refused(saved, make, says):
    with fails("invalid_argument", says):
        weightlift.load_into(make(), saved(w=W))


def test_options_about_what_comes_back_do_not_apply(saved):
    with pytest.raises(TypeError, match="framework"):
        weightlift.load_into({"w": W.clone()}, saved(w=W), framework="numpy")
