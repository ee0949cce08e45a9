"""Files that look like the model and are not, and intact ones that look damaged."""

import io
import subprocess
import tarfile

import pytest
from layouts import BIN, SINGLE

import weightlift

DCP = {".metadata": b"x", "__0_0.distcp": b"x", "__1_0.distcp": b"x"}
ZERO = {f"zero_pp_rank_{n}_mp_rank_00_{kind}_states.pt": "a" for n in (0, 1) for kind in ("model", "optim")}
MEGATRON = {f"mp_rank_0{n}/model_optim_rng.pt": "a" for n in (0, 1)}


def inside(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


class TestTrainersParts:
    @pytest.mark.parametrize(
        ("saved", "tool"),
        [
            (DCP, "dcp_to_torch"),
            (DCP | {"metadata.pt": "rng"}, "dcp_to_torch"),
            (inside("pytorch_model_fsdp_0", DCP) | {"extra_state.pt": "rng"}, "dcp_to_torch"),
            (ZERO, "zero_to_fp32"),
            (dict(list(ZERO.items())[:1]), "zero_to_fp32"),
            (inside("global_step9", ZERO) | {"latest": b"global_step9"}, "zero_to_fp32"),
            ({"mp_rank_00_model_states.pt": "a", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt": "a"}, "DeepSpeed"),
            ({"mp_rank_01_model_states.pt": "a"}, "DeepSpeed"),
            (MEGATRON, "Megatron"),
            (inside("iter_0000100", MEGATRON), "Megatron"),
            ({"consolidated.00.pth": "a", "consolidated.01.pth": "a"}, "convert_llama"),
            ({"consolidated.01.pth": "a"}, "convert_llama"),
            ({"consolidated.00.pth": "a", "checklist.chk": b"1  consolidated.00.pth\n2  consolidated.01.pth"}, "Meta"),
            ({"model_world_size_4_rank_0.pt": "a"}, "FSDP"),
            ({f"layer_0_expert_{n}_mp_rank_00_model_states.pt": "a" for n in (0, 1)}, "DeepSpeed MoE"),
            ({"layer_0_expert_0_mp_rank_00_model_states.pt": "a"}, "DeepSpeed MoE"),
            ({f"weights_tp_rank_0{n}.pt": "a" for n in (0, 1)}, "for each rank"),
        ],
    )
    def test_the_layout_is_named_with_its_converter_and_no_way_to_load_a_part(self, folder, saved, tool):
        with pytest.raises(weightlift.Error, match=tool) as caught:
            weightlift.open(folder.put(saved).source)
        assert caught.value.hint.startswith("convert it with")

    @pytest.mark.parametrize(
        ("saved", "layout"),
        [
            ({"model0-mp8.safetensors": "a", "model1-mp8.safetensors": "a"}, "DeepSeek"),
            ({"model0-mp8.safetensors": "a"}, "DeepSeek"),
            ({"rank0.safetensors": "a", "rank1.safetensors": "a"}, "TensorRT-LLM"),
            ({"rank0.safetensors": "a", "config.json": b'{"mapping": {"world_size": 2}}'}, "TensorRT-LLM"),
        ],
    )
    def test_parts_that_were_cut_for_an_engine_lead_back_to_their_model(self, folder, saved, layout):
        with pytest.raises(weightlift.Error, match=layout) as caught:
            weightlift.open(folder.put(saved).source)
        assert caught.value.hint.startswith("load the model that it was converted from")

    @pytest.mark.parametrize("rank", ["mp_rank_00", "mp_rank_01"])
    def test_one_ranks_folder_is_not_the_model(self, folder, rank):
        folder.put(MEGATRON).fails("no_weights", "Megatron", subfolder=rank)
        folder.at(f"/{rank}").fails("no_weights", "Megatron")

    @pytest.mark.parametrize(
        "name", ["consolidated.00.pth", "mp_rank_00_model_states.pt", "model0-mp1.safetensors", "rank0.safetensors"]
    )
    def test_a_save_in_one_part_loads(self, folder, name):
        folder.put({name: "a"}).gives({"a": name})

    def test_the_only_rank_of_megatron_loads(self, folder):
        name = "mp_rank_00/model_optim_rng.pt"
        folder.put({name: "a"}).gives({"a": name}, subfolder="mp_rank_00")

    @pytest.mark.parametrize("name", [SINGLE, BIN, "m.gguf"])
    def test_the_converted_model_beside_the_parts_loads(self, folder, name):
        folder.put(DCP | inside("global_step9", ZERO) | {name: "a"}).gives({"a": name})

    def test_a_part_of_dcp_is_named_for_what_it_is(self, folder):
        folder.put(DCP).at("/__0_0.distcp").fails("unsupported", "dcp_to_torch")


class TestDrafts:
    @pytest.mark.parametrize(
        "draft",
        [
            "mtp-Chat-Q4_0",
            "dflash-Chat-Q4_0",
            "eagle3-Chat-Q4_0",
            "eagle-Chat-Q4_0",
            "MTP/Chat-Q4_0",
            "Chat-DFlash-Q4_0",
        ],
    )
    def test_a_draft_is_no_quant_of_the_model(self, folder, draft):
        folder.put({"Chat-Q8_0.gguf": "a", f"{draft}.gguf": "draft"}).gives({"a": "Chat-Q8_0.gguf"})
        assert folder.fails("no_weights", variant="Q4_0").hint == "set `variant` to Q8_0"
        folder.at(f"/{draft}.gguf").gives({"draft": f"{draft}.gguf"})

    @pytest.mark.parametrize("place", ["", "Q4_0/"])
    @pytest.mark.parametrize(("end", "hint"), [(".part1of2", "join"), (".incomplete", "has not finished")])
    def test_a_draft_does_not_stand_in_for_a_model_that_is_not_whole(self, folder, place, end, hint):
        folder.put({"eagle-Chat-Q8_0.gguf": "draft", f"{place}Chat-Q4_0.gguf{end}": b"x"}).fails("no_weights", hint)

    @pytest.mark.parametrize(
        ("model", "draft"), [("Chat-MTP", "eagle-Chat"), ("Eagle2-9B", "Eagle2-9B-MTP"), ("Chat", "draft")]
    )
    def test_a_draft_is_told_from_a_model_with_any_name(self, folder, model, draft):
        folder.put({f"{model}-Q4_0.gguf": "a", f"{draft}-Q8_0.gguf": "draft"}).gives({"a": f"{model}-Q4_0.gguf"})
        folder.fails("no_weights", variant="Q8_0")

    @pytest.mark.parametrize("model", ["Eagle2-9B", "Eagle", "Chat-MTP"])
    def test_another_model_with_such_a_word_is_no_draft(self, folder, model):
        folder.put({f"{model}-Q4_0.gguf": "a", "llama-9B-Q4_0.gguf": "a"}).fails("ambiguous")

    @pytest.mark.parametrize("model", ["Eagle2-9B", "Chat-MTP"])
    def test_a_model_may_have_such_a_word_in_its_own_name(self, folder, model):
        folder.put({f"{model}-{quant}.gguf": "a" for quant in ("Q4_0", "Q8_0")})
        folder.gives({"a": f"{model}-Q4_0.gguf"}, variant="Q4_0")


class TestIntactFiles:
    @pytest.mark.parametrize("ends", [(".part1of2", ".part2of2"), ("-split-a", "-split-b"), (".001", ".002")])
    def test_the_hint_joins_a_file_that_was_cut_in_pieces(self, disk, ends):
        whole = disk.put({"it's.Q8_0.gguf": "a"}).path / "it's.Q8_0.gguf"
        content = whole.read_bytes()
        whole.unlink()
        disk.put({whole.name + ends[0]: content[:100], whole.name + ends[1]: content[100:]})
        disk.at(f"/{whole.name}{ends[1]}").fails("unsupported", "join")
        subprocess.run(disk.fails("no_weights", "join").hint.split("`")[1], shell=True, cwd=disk.path, check=True)
        disk.gives({"a": whole.name})

    @pytest.mark.parametrize("magic", [b"lmgg", b"fmgg", b"tjgg"])
    def test_ggml_is_named(self, disk, magic):
        disk.put({"ggml-model-q4_0.bin": magic + bytes(range(200))}).fails("unsupported", "GGML", "GGUF")

    @pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
    @pytest.mark.parametrize(("first", "code"), [("sys_info", "unsupported"), ("model.bin", "not_a_checkpoint")])
    def test_torchs_tar_format_is_told_from_other_archives(self, disk, form, first, code):
        with tarfile.open(disk.path / "resnet.pth", "w", format=form) as archive:
            member = tarfile.TarInfo(first)
            member.size, member.mtime = 4, 1.5
            archive.addfile(member, io.BytesIO(b"data"))
        disk.fails(code, "tar")

    @pytest.mark.parametrize(("name", "written_as"), [("best.pth.tar", "w.pth"), ("flux.sft", "w.safetensors")])
    def test_rarer_extensions_are_found_in_a_folder(self, folder, name, written_as):
        (folder.put({written_as: "a"}).path / written_as).rename(folder.path / name)
        folder.gives({"a": written_as})
