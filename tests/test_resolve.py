"""From a source to the files that are candidates: syntax, listings, subfolders and the Hub's cache."""

import os
from pathlib import Path

import pytest
from layouts import FROM_SHARDS, INDEX, ONE, SHARDED, SINGLE, TWO, Folder, index, is_listing, shard
from servers import s3_error
from support import fails

import weightlift

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1234\n"


class TestSyntax:
    @pytest.mark.parametrize("source", ["org/name", "./org/name", "../m/org/name", "~/org/name", "file://{}/org/name"])
    def test_a_path_that_exists_is_local(self, disk, hub, monkeypatch, source):
        disk.put({f"org/name/{SINGLE}": "a"})
        monkeypatch.chdir(disk.path)
        monkeypatch.setenv("HOME", str(disk.path))
        Folder(disk.path, source.format(disk.path)).gives({"a": f"org/name/{SINGLE}"})
        assert hub.log == []

    @pytest.mark.parametrize("source", ["./name", "../name", "~/name", "/no-such-name", Path("org/name")])
    def test_an_absent_path_is_never_a_hub_id(self, disk, hub, monkeypatch, source):
        monkeypatch.chdir(disk.path)
        with fails("not_found", "name"):
            weightlift.open(source)
        assert hub.log == []

    def test_a_scheme_wins_over_a_folder_and_an_absent_bare_name_is_on_the_hub(self, disk, hub, monkeypatch):
        disk.put({f"org/name/{SINGLE}": "local", "upload": "remote"})
        hub.commit("org/name", {SINGLE: (disk.path / "upload").read_bytes()})
        Folder(disk.path, "org/name").gives({"remote": "upload"})
        monkeypatch.chdir(disk.path)
        Folder(disk.path, "hf://org/name").gives({"remote": "upload"})

    @pytest.mark.parametrize("name", ["a%20b", "a+b", "a b#c?d=e", "[a] b", "a*", "é 名"])
    def test_paths_and_keys_are_literal(self, folder, name):
        file = f"{name}.safetensors"
        folder.put({f"{name}/{file}": "a", f"{name}/{INDEX}": index(a=file), f"a b/{SINGLE}": "decoy"})
        folder.at(f"/{name}").gives({"a": f"{name}/{file}"})
        folder.at(f"/{name}/{file}").gives({"a": f"{name}/{file}"})

    def test_a_glob_matches_nothing(self, folder):
        folder.put(SHARDED).at("/*.safetensors").fails("not_found")

    @pytest.mark.parametrize("name", [TWO, "optimizer.safetensors", ".hidden.safetensors", "no-extension"])
    def test_a_file_is_used_as_given(self, anywhere, name):
        anywhere.put(SHARDED | {name: "b"}).at(f"/{name}").gives({"b": name})

    def test_an_index_means_its_whole_set(self, anywhere):
        anywhere.put(SHARDED | {SINGLE: "a b"}).at(f"/{INDEX}").gives(FROM_SHARDS)

    def test_a_folder_may_be_named_like_a_file(self, folder):
        folder.put({f"{SINGLE}/{SINGLE}": "a"}).at(f"/{SINGLE}").gives({"a": f"{SINGLE}/{SINGLE}"})


class TestListing:
    def test_a_model_is_listed_once_and_read_conditionally(self, bucket, files):
        bucket.put(SHARDED | {f"onnx/{SINGLE}": "x"}).gives(FROM_SHARDS)
        listing, *reads = files.log
        assert is_listing(listing)
        assert all(read.method == "GET" and "If-Match" in read.headers for read in reads)

    def test_a_file_replaced_after_opening_fails_the_load(self, anywhere):
        checkpoint = weightlift.open(anywhere.put(SHARDED).source)
        os.replace(anywhere.put({"new/" + TWO: "b"}).path / "new" / TWO, anywhere.path / TWO)
        with fails("changed", TWO):
            checkpoint.load()

    def test_a_failed_listing_is_its_own_error(self, bucket, files):
        files.fail(500, when=is_listing)
        bucket.put(SHARDED).fails("unavailable", "500", timeout=0.3)

    @pytest.mark.parametrize("others", [{}, {"config.json": b"{}"}])
    def test_a_refused_listing_is_not_taken_for_a_lack_of_weights(self, bucket, files, others):
        files.hook(lambda *_: s3_error(403, "AccessDenied"), when=is_listing)
        bucket.put({"odd.safetensors": "a"} | others).fails("access_denied", "s3:ListBucket")

    @pytest.mark.parametrize("name", [SINGLE, "diffusion_pytorch_model.safetensors", "consolidated.safetensors"])
    def test_without_a_listing_the_usual_names_are_tried(self, unlistable, name):
        unlistable.put({name: "a"}).gives({"a": name})

    def test_without_a_listing_variants_are_still_found(self, unlistable):
        unlistable.put({"config.json": b"{}", "model.fp16.safetensors": "a"})
        unlistable.gives({"a": "model.fp16.safetensors"}, variant="fp16")
        unlistable.gives({"a": "model.fp16.safetensors"}, {"variant_only": "fp16"})

    @pytest.mark.parametrize(("others", "code"), [({}, "not_found"), ({"config.json": b"{}"}, "no_weights")])
    def test_a_web_folder_without_a_usual_name_says_what_to_give(self, web, others, code):
        web.put({"odd.safetensors": "a"} | others).fails(code, "cannot be listed", "URL of the weight file")


class TestPrefixes:
    @pytest.mark.parametrize("slashes", ["", "/", "///"])
    def test_a_prefix_never_takes_in_its_siblings(self, anywhere, slashes):
        anywhere.put({f"v1/{SINGLE}": "a", f"v1-old/{SINGLE}": "a", "v1.safetensors": "a"})
        anywhere.at(f"/v1{slashes}").gives({"a": f"v1/{SINGLE}"})

    @pytest.mark.parametrize("rest", ["/v", "/V1", f"/v1/{ONE}"])
    def test_a_prefix_with_nothing_under_it_is_not_found(self, folder, rest):
        folder.put({f"v1/{SINGLE}": "a"}).at(rest).fails("not_found", rest)

    def test_every_page_of_a_listing_counts(self, bucket, files):
        files.page_size = 2
        bucket.put(SHARDED | {"z.safetensors": "z"}).gives(FROM_SHARDS, {"extra_weights": "z.safetensors"})

    def test_folder_markers_are_not_files(self, bucket, files):
        def add_markers(_, reply):
            markers = [b"<Contents><Key>m/%s</Key><Size>0</Size></Contents>" % key for key in (b"", b"x_%24folder%24")]
            reply.body = reply.body.replace(b"</IsTruncated>", b"</IsTruncated>" + b"".join(markers))

        files.hook(add_markers, when=is_listing)
        bucket.fails("not_found")
        assert [file.name for file in weightlift.open(bucket.put({SINGLE: "a"}).source).files] == [SINGLE]


class TestSubfolders:
    def test_only_the_top_level_counts(self, folder):
        below = {f"{name}/{SINGLE}": "a" for name in ("original", "onnx", "checkpoint-5", "other")}
        folder.put(below | {"odd.safetensors": "a"}).gives({"a": "odd.safetensors"})

    def test_a_top_without_weights_names_the_subfolders_that_have_them(self, folder):
        folder.put(
            {f"unet/{SINGLE}": "a", f"checkpoint-5/{ONE}": "a", "logs/optimizer.pt": b"x", f".git/{SINGLE}": "a"}
        )
        assert folder.fails("no_weights", "subfolder").hint.endswith(": checkpoint-5, unet")

    @pytest.mark.parametrize("subfolder", ["x/unet", "./x/unet/", Path("x/unet")])
    def test_subfolder_moves_the_top(self, anywhere, subfolder):
        anywhere.put({SINGLE: "a", f"x/unet/{SINGLE}": "a"}).gives({"a": f"x/unet/{SINGLE}"}, subfolder=subfolder)

    def test_a_wrong_subfolder_does_not_fall_back_to_the_top(self, folder):
        folder.put(SHARDED).fails("not_found", "unet", subfolder="unet")
        folder.fails("invalid_argument", "..", subfolder="../m")


class TestNeverCandidates:
    CLUTTER = (
        *(f"._{SINGLE}", ".model.safetensors", "training_args.bin", "optimizer.pt", "optimizer.safetensors"),
        *("scheduler.pt", "scaler.pt", "rng_state_0.pth", "zero_pp_rank_0_optim_states.pt", "pytorch_model_fsdp.bin"),
        *("openvino_model.bin", "model.onnx", "tf_model.h5", "flax_model.msgpack"),
        *(SINGLE + suffix for suffix in (".incomplete", ".part", ".tmp", ".aria2")),
    )

    def test_clutter_is_neither_chosen_nor_a_rival(self, folder):
        folder.put(dict.fromkeys(self.CLUTTER, b"x")).fails("no_weights", "trainer state", "hidden file")
        folder.put({"odd.safetensors": "a"}).gives({"a": "odd.safetensors"}, extras=True)

    def test_every_file_is_recorded_with_a_reason(self, folder):
        folder.put(SHARDED | dict.fromkeys(self.CLUTTER, b"x") | {"onnx/model.onnx": b"x"})
        files = weightlift.open(folder.source).files
        assert sorted(file.name for file in files if file.reason) == sorted([*SHARDED, *self.CLUTTER, "onnx/"])
        assert [(file.name, file.size) for file in files if file.chosen] == [
            (name, (folder.path / name).stat().st_size) for name in (ONE, TWO)
        ]

    @pytest.mark.parametrize("partial", [f"{TWO}.part", f"{TWO}.x1Yz.tmp", f"{TWO}_.gstmp", "0f3a.incomplete"])
    def test_a_partial_download_is_named_in_the_error_that_it_explains(self, folder, partial):
        assert partial in folder.put({partial: b"x"}).fails("no_weights").hint
        assert partial in folder.put({ONE: "a"}).fails("missing_shards").hint

    def test_other_temporary_files_explain_nothing(self, folder):
        assert "subfolder" in folder.put({"notes.tmp": b"x", f"unet/{SINGLE}": "a"}).fails("no_weights").hint


class TestHubCache:
    @pytest.fixture
    def cache(self, disk):
        repo = disk.path / "models--org--name"
        disk.put({f"{repo.name}/{name}": content for name, content in {"blobs/old": "a", "blobs/new": "a"}.items()})
        disk.put({f"{repo.name}/refs/main": b"c1\n", f"{repo.name}/refs/pr/7": b"c2"})
        for commit, blob in (("c1", "new"), ("c2", "old")):
            (repo / "snapshots" / commit).mkdir(parents=True)
            (repo / "snapshots" / commit / SINGLE).symlink_to(f"../../blobs/{blob}")
        return Folder(repo, str(repo))

    @pytest.mark.parametrize(("revision", "blob"), [(None, "new"), ("pr/7", "old"), ("c2", "old")])
    def test_a_repositorys_folder_follows_its_refs(self, cache, revision, blob):
        cache.gives({"a": f"models--org--name/blobs/{blob}"}, revision=revision)

    def test_an_absent_revision_lists_the_snapshots(self, cache):
        cache.fails("not_found", "v9", "c1, c2", revision="v9")

    def test_links_are_classified_by_their_own_name_and_followed_to_the_end(self, cache):
        (cache.path / "blobs/new").rename(cache.path / "optimizer.pt")
        (cache.path / "blobs/new").symlink_to("../optimizer.pt")
        cache.gives({"a": "models--org--name/blobs/new"})

    def test_a_dangling_link_names_its_target_only_if_it_is_chosen(self, cache):
        (cache.path / "snapshots/c1/pytorch_model.bin").symlink_to("../../blobs/gone")
        cache.gives({"a": "models--org--name/blobs/new"})
        (cache.path / "blobs/new").unlink()
        cache.fails("not_found", "blobs/new")

    def test_a_copy_with_no_links_works_on_any_listed_store(self, folder):
        name = f"models--org--name/snapshots/c1/unet/{SINGLE}"
        folder.put({name: "a", "models--org--name/refs/main": b"c1"})
        folder.at("/models--org--name").gives({"a": name}, subfolder="unet")


class TestCheckingFirst:
    def test_one_error_names_every_bad_file_under_the_first_ones_code(self, anywhere):
        names = [shard(number, 4) for number in (1, 2, 3, 4)]
        anywhere.put(dict(zip(names, "abcd", strict=True)) | {INDEX: index(**dict(zip("abcd", names, strict=True)))})
        anywhere.put({names[1]: (anywhere.path / names[1]).read_bytes()[:-1], names[2]: POINTER, names[3]: b""})
        error = anywhere.fails("truncated", "3 of 4", *names[1:], "LFS", "empty")
        assert names[0] not in error.message

    def test_opening_many_shards_costs_one_request_for_each(self, bucket, files):
        homes = {f"t{number}": shard(number, 60) for number in range(1, 61)}
        bucket.put({file: name for name, file in homes.items()} | {INDEX: index(**homes), "config.json": b"{}"})
        checkpoint = weightlift.open(bucket.source)
        assert {name: info.file for name, info in checkpoint.tensors.items()} == homes
        assert len(files.log) - checkpoint.report.hedges <= 60 + 3


def test_a_suggested_subfolder_includes_the_one_that_was_given(disk):
    disk.put({"run/final/model.safetensors": "a"}).fails("no_weights", "has them: run/final", subfolder="run")
