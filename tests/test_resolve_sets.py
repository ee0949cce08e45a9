"""Choosing one set among a folder's weight files."""

import re

import pytest
from layouts import BIN, FROM_SHARDS, INDEX, ONE, SHARDED, SINGLE, TWO, config, index, shard

from weightlift import Shard

MISTRAL, ADAPTER, FP16 = "consolidated.safetensors", "adapter_model.safetensors", "model.fp16.safetensors"


class TestPrecedence:
    def test_each_set_outranks_the_next(self, folder):
        folder.put({"adapter_config.json": b"{}"})
        for name in ("odd.tensors", ADAPTER, BIN, MISTRAL, SINGLE):
            folder.put({name: "a"}).gives({"a": name}, {"adapter_only": ""} if name == ADAPTER else None)

    @pytest.mark.parametrize("named", ["odd.safetensors", "sub/odd.safetensors"])
    def test_the_config_outranks_every_name(self, anywhere, named):
        anywhere.put(SHARDED | {named: "a", "config.json": config(transformers_weights=named)}).gives({"a": named})

    def test_the_config_may_name_an_index(self, anywhere):
        other = "odd.safetensors.index.json"
        anywhere.put(SHARDED | {other: index(b=TWO), "config.json": config(transformers_weights=other)})
        anywhere.gives({"b": TWO})

    def test_options_outrank_the_config(self, folder):
        folder.put({SINGLE: "a", FP16: "a", MISTRAL: "a", "config.json": config(transformers_weights=SINGLE)})
        folder.gives({"a": FP16}, variant="fp16")
        folder.gives({"a": MISTRAL}, format="mistral")

    @pytest.mark.parametrize(
        ("content", "code"),
        [
            (config(transformers_weights="gone.safetensors"), "missing_shards"),
            (config(transformers_weights=f"../m/{SINGLE}"), "bad_index"),
            (config(transformers_weights=[SINGLE]), "bad_index"),
            (config(transformers_weights=SINGLE)[:-1], "bad_index"),
        ],
    )
    def test_a_config_that_names_the_weights_wrongly_is_not_passed_over(self, folder, content, code):
        folder.put({SINGLE: "a", "config.json": content}).fails(code, "config.json")

    @pytest.mark.parametrize("content", [b"", b"{broken", b"\xff\x00", b"[]", config(transformers_weights=None)])
    def test_any_other_config_is_no_obstacle(self, folder, content):
        folder.put({SINGLE: "a", "config.json": content}).gives({"a": SINGLE})

    def test_a_config_may_hold_pythons_own_numbers(self, folder):
        content = config(limit=[float("-inf"), float("nan")], transformers_weights="NaN.safetensors")
        folder.put({SINGLE: "a", "NaN.safetensors": "a", "config.json": content}).gives({"a": "NaN.safetensors"})

    @pytest.mark.parametrize(
        "names",
        [
            (SINGLE, "diffusion_pytorch_model.safetensors"),
            ("v1.0.safetensors", "v1.5.safetensors"),
            ("odd.safetensors", "odd.pt"),
            ("consolidated.00.pth", "consolidated.01.pth"),
        ],
    )
    def test_sets_of_equal_rank_are_ambiguous(self, folder, names):
        folder.put(dict.fromkeys(names, "a")).fails("ambiguous", *names)

    def test_only_the_bin_of_a_standard_pytorch_name_is_standard(self, folder):
        folder.put({BIN: "a", "pytorch_model.pt": "a"}).gives({"a": BIN})

    def test_format_picks_its_set(self, folder):
        by_format = {"safetensors": SINGLE, "mistral": MISTRAL, "pytorch": BIN}
        by_format |= {"tensorizer": "model.tensors", "gguf": "m.gguf"}
        folder.put(dict.fromkeys(by_format.values(), "a"))
        for format, name in by_format.items():
            folder.gives({"a": name}, format=format)

    @pytest.mark.parametrize("format", ["mistral", "pytorch", "tensorizer", "gguf"])
    def test_an_absent_format_lists_what_is_there(self, folder, format):
        folder.put({SINGLE: "a"}).fails("no_weights", format, SINGLE, format=format)

    def test_a_damaged_set_is_not_exchanged_for_another(self, anywhere):
        anywhere.put({MISTRAL: "a", SINGLE: b""}).fails("not_a_checkpoint", SINGLE)


class TestShardsWithoutAnIndex:
    FORMS = ("model-{}.safetensors", "model_{}.safetensors", "odd-{}-final.safetensors", "{}.safetensors")

    @pytest.mark.parametrize("form", FORMS)
    def test_every_number_is_required(self, folder, form):
        first, second, third = (shard(number, 3, form) for number in (1, 2, 3))
        folder.put({first: "a"}).fails("missing_shards", second, third)
        folder.put({third: "c"}).fails("missing_shards", second)
        folder.put({second: "b"}).gives({"a": first, "b": second, "c": third}, {"no_index": "3 files"})

    def test_a_count_in_the_billions_fails_as_quickly(self, folder):
        folder.put({shard(1, 4_000_000_000): "a"}).fails("missing_shards", "4000000000 files")

    @pytest.mark.parametrize("others", [[shard(1, 1)], [shard(3, 3)], [SINGLE], ["model-1-of-2.safetensors"]])
    def test_two_saves_are_never_merged(self, folder, others):
        folder.put({ONE: "a", TWO: "b"} | dict.fromkeys(others, "c")).fails("ambiguous", ONE, *others)

    def test_a_single_file_outranks_the_remains_of_shards(self, folder):
        folder.put({SINGLE: "a", TWO: "b"}).gives({"a": SINGLE})


class TestExtras:
    def test_other_safetensors_warn_and_load_on_request(self, folder):
        folder.put(SHARDED | {"mtp.safetensors": "m"}).gives(FROM_SHARDS, {"extra_weights": "mtp.safetensors"})
        folder.gives(FROM_SHARDS | {"m": "mtp.safetensors"}, extras=True)

    @pytest.mark.parametrize("extras", [False, True])
    def test_copies_and_adapters_are_not_extras(self, folder, extras):
        copies = [FP16, MISTRAL, shard(1, 3), shard(1, 1, "pytorch_model-{}.safetensors"), "mtp.fp16.safetensors"]
        adapters = [ADAPTER, "adapters.safetensors", "pytorch_lora_weights.safetensors"]
        folder.put(SHARDED | dict.fromkeys(copies + adapters, "x")).gives(FROM_SHARDS, extras=extras)

    def test_a_file_that_the_index_names_is_not_an_extra(self, folder):
        folder.put(SHARDED | {"mtp.safetensors": "m", INDEX: index(**FROM_SHARDS, m="mtp.safetensors")})
        folder.gives(FROM_SHARDS | {"m": "mtp.safetensors"})

    def test_an_extra_must_be_whole_and_may_not_repeat_a_tensor(self, folder):
        first, second = (shard(number, 2, "mtp-{}.safetensors") for number in (1, 2))
        folder.put({SINGLE: "a", first: "m"}).fails("missing_shards", second, extras=True)
        folder.put({second: "a"}).fails("duplicate_tensor", SINGLE, second, extras=True)


class TestAdapters:
    def test_an_adapter_alone_loads_and_names_its_base(self, anywhere):
        anywhere.put({ADAPTER: "lora", "adapter_config.json": config(base_model_name_or_path="org/base")})
        anywhere.gives({"lora": ADAPTER}, {"adapter_only": "org/base"})

    def test_a_stray_file_never_passes_for_the_model_of_an_adapters_folder(self, folder):
        folder.put({ADAPTER: "lora", "new_embeddings.safetensors": "e", "head.pt": "h"}).fails("ambiguous", ADAPTER)
        warnings = {"adapter_only": "head.pt", "extra_weights": "new_embeddings"}
        folder.put({"adapter_config.json": b"{}"}).gives({"lora": ADAPTER}, warnings)

    def test_an_adapter_in_both_formats_is_read_from_safetensors(self, folder):
        folder.put({ADAPTER: "lora", "adapter_model.bin": "lora"}).gives({"lora": ADAPTER}, {"adapter_only": ""})

    def test_an_adapter_does_not_stand_in_for_a_model_in_another_format(self, folder):
        folder.put({ADAPTER: "lora", BIN: "a"}).fails("no_weights", BIN, format="safetensors")


class TestVariants:
    SPELLINGS = (
        ("model.fp16-{}.safetensors", "model.safetensors.index.fp16.json"),
        ("model-{}.fp16.safetensors", "model.safetensors.fp16.index.json"),
    )

    @pytest.mark.parametrize(("form", "its_index"), SPELLINGS)
    def test_plain_is_the_default_and_both_spellings_load_on_request(self, anywhere, form, its_index):
        homes = {"a": shard(1, 2, form), "b": shard(2, 2, form)}
        anywhere.put(SHARDED | {homes["a"]: "a", homes["b"]: "b", its_index: index(**homes)}).gives(FROM_SHARDS)
        anywhere.gives(homes, variant="fp16")

    def test_the_two_spellings_are_not_merged(self, folder):
        names = [shard(number, 2, form) for form, _ in self.SPELLINGS for number in (1, 2)]
        folder.put(dict(zip(names, "abcd", strict=True))).fails("ambiguous", variant="fp16")

    def test_a_lone_variant_loads_with_a_warning_and_two_are_ambiguous(self, folder):
        folder.put({FP16: "a"}).gives({"a": FP16}, {"variant_only": "fp16"})
        folder.put({"model.non_ema.safetensors": "a"}).fails("ambiguous", "`variant`", "fp16", "non_ema")

    def test_an_absent_variant_lists_those_present(self, folder):
        assert "leave `variant` out" in folder.put({SINGLE: "a"}).fails("no_weights", variant="bf16").hint
        assert "fp16" in folder.put({FP16: "a"}).fails("no_weights", "bf16", variant="bf16").hint


class TestRanks:
    @pytest.fixture(params=[{}, {INDEX: SHARDED[INDEX]}], ids=["no index", "the original's index"])
    def ranked(self, folder, request):
        parts = {f"model-rank-{rank}-part-{part}.safetensors": "ab"[part] for rank in (0, 1) for part in (0, 1)}
        return folder.put(parts | request.param)

    def test_each_rank_gets_all_of_its_own_parts(self, ranked):
        for rank in (0, 1):
            origins = {"a": f"model-rank-{rank}-part-0.safetensors", "b": f"model-rank-{rank}-part-1.safetensors"}
            ranked.gives(origins, shard=Shard(rank, 2))

    @pytest.mark.parametrize("given", [None, Shard(0, 1), Shard(0, 4)])
    def test_another_world_size_is_ambiguous(self, ranked, given):
        ranked.fails("ambiguous", "`shard`", "must be 2", shard=given)

    @pytest.mark.parametrize("part", [0, 1])
    def test_a_missing_part_fails_its_rank(self, ranked, part):
        (ranked.path / f"model-rank-1-part-{part}.safetensors").unlink()
        ranked.fails("missing_shards", f"part {part} of rank 1", shard=Shard(1, 2))


class TestGguf:
    SPLITS = (shard(1, 2, "Q8_0/m-Q8_0-{}.gguf"), shard(2, 2, "Q8_0/m-Q8_0-{}.gguf"))

    @pytest.fixture
    def quants(self, folder):
        singles = dict.fromkeys(["m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-BF16.gguf", "mmproj-F16.gguf"], "a")
        return folder.put(singles | dict(zip(self.SPLITS, "ab", strict=True)))

    def test_several_quants_are_listed_with_their_sizes(self, quants):
        size = sum((quants.path / name).stat().st_size for name in self.SPLITS)
        quants.fails("ambiguous", "4 sets", "variant Q4_K_M", "variant BF16", f"{size} B  variant Q8_0")

    def test_a_quant_matches_as_a_whole_token_in_any_case(self, quants):
        quants.gives({"a": "m-Q4_K_M.gguf"}, variant="q4_k_m")
        quants.gives({"a": "m.Q4_K.gguf"}, variant="Q4_K")
        for part in ("F16", "Q4", "K_M"):
            quants.fails("no_weights", "BF16, Q4_K, Q4_K_M, Q8_0", variant=part)

    def test_a_quant_is_found_between_underscores(self, disk):
        names = {"Q4_0": "chat-2B_q4_0-it.gguf", "Q8_0": "chat_q8_0_it.gguf", "IQ2_XXS": "chat_IQ2_XXS_7b.gguf"}
        disk.put(dict.fromkeys([*names.values(), "chat_Q4_0_4_8.gguf", "chat_Q5_K_P.gguf"], "a"))
        for quant, name in names.items():
            disk.gives({"a": name}, variant=quant)
        disk.fails("no_weights", "IQ2_XXS, Q4_0_4_8, Q5_K_P, q4_0, q8_0", variant="Q5_K")

    def test_a_plain_quant_wins_over_its_twin(self, disk):
        disk.put({"m-UD-Q4_K_M.gguf": "a"}).gives({"a": "m-UD-Q4_K_M.gguf"}, variant="Q4_K_M")
        disk.put({"m-Q4_K_M.gguf": "a"}).gives({"a": "m-Q4_K_M.gguf"}, variant="Q4_K_M")
        disk.gives({"a": "m-UD-Q4_K_M.gguf"}, variant="UD-Q4_K_M")

    @pytest.mark.parametrize("variant", [None, "Q4_0"])
    def test_each_variant_that_is_offered_selects_its_file(self, disk, variant):
        names = ["m-Q4_0.gguf", "big-m-Q4_0.gguf", "m-Q8_0.gguf", "m-UD-Q8_0.gguf"]
        error = disk.put(dict.fromkeys(names, "a")).fails("ambiguous", variant=variant)
        offered = re.findall(r"(\S+\.gguf) .* variant (\S+)", error.message)
        assert len(offered) == (2 if variant else 4)
        assert ("choose one with `variant`" in error.hint) == (variant is None)
        for name, selector in offered:
            disk.gives({"a": name}, variant=selector)

    def test_splits_load_by_quant_or_from_any_one_of_them(self, quants):
        origins = dict(zip("ab", self.SPLITS, strict=True))
        quants.gives(origins, variant="Q8_0")
        quants.at(f"/{self.SPLITS[1]}").gives(origins)

    def test_a_missing_split_is_named(self, quants):
        (quants.path / self.SPLITS[0]).unlink()
        quants.fails("missing_shards", "00001-of-00002", variant="Q8_0")
        quants.at(f"/{self.SPLITS[1]}").fails("missing_shards", "00001-of-00002")

    def test_a_renamed_split_does_not_pass_for_the_model(self, folder):
        (folder.put({self.SPLITS[0]: "a"}).path / self.SPLITS[0]).rename(folder.path / "model.gguf")
        folder.fails("missing_shards", "model.gguf")

    def test_companions_and_deeper_files_are_not_the_model(self, folder):
        others = ["mmproj-F16.gguf", "m-mmproj.gguf", "imatrix.gguf", "original/m.gguf", "x/y/m.gguf"]
        folder.put(dict.fromkeys([*others, "IQ2/m-imatrix-IQ2_M.gguf"], "a")).gives({"a": "IQ2/m-imatrix-IQ2_M.gguf"})

    def test_safetensors_beside_it_are_not_its_extras(self, folder):
        folder.put({"m-Q8_0.gguf": "a", "m.safetensors": "x"}).gives({"a": "m-Q8_0.gguf"}, format="gguf", extras=True)
