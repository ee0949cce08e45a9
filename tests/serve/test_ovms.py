"""`weightlift ovms`, with a scripted engine behind the real worker's arguments."""

import json

import pytest
from serve.graphs import EMBEDDINGS, FILES, LLM, RERANK, add, write_config, write_earlier_graph
from support import command, eventually

AVAILABLE = ("AVAILABLE", "OK", "OK")


@pytest.fixture
def repository(manager, monkeypatch):
    manager.install_openvino()
    monkeypatch.setenv("PYTHONPATH", str(manager.site))
    # Nothing can be written there, as in a container with a read-only root.
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", "/dev/null/cache")
    (manager.folder / "models").mkdir()
    return manager.folder / "models"


def flags(manager, name):
    """The flags of the model's last start, by name. A flag with no value is True."""
    words = [part for word in manager.events("start", name)[-1]["args"] for part in word.split("=", word[:2] == "--")]
    pairs = zip(words, [*words[1:], "--"], strict=True)
    return {word: after.startswith("--") or after for word, after in pairs if word.startswith("--")}


def post(manager, path="/v3/chat/completions", headers=None, **body):
    return manager.request("POST", path, body, headers)


def test_both_lists_and_every_route(manager, repository):
    add(repository / "org/a")
    add(repository / "elsewhere/b").joinpath("graph.pbtxt").rename(repository / "b.pbtxt")
    add(repository / "c", kind=EMBEDDINGS)
    (repository / "c/1").mkdir()
    (repository / "c/graph.pbtxt").rename(repository / "c/1/graph.pbtxt")
    graphs = [{"name": "b", "base_path": "elsewhere/b", "graph_path": "../../b.pbtxt"}, {"name": "c", "base_path": ""}]
    config = write_config(repository, "org/a", mediapipe_config_list=graphs)
    before = sorted(repository.rglob("*"))
    manager.ovms("--config_path", config)

    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": "OK"}}
    assert manager.get("/v1/config").json == {name: {"model_version_status": [status]} for name in ("org/a", "b", "c")}
    for path in ("/v1/models/org%2Fa", "/v1/models/org/a/versions/1"):
        assert manager.get(path).json.items() >= {"id": "org/a", "model_version_status": [status]}.items()
    for prefix in ("v3", "v3/v1", "v1"):
        client = manager.client(prefix=prefix)
        assert {(model.id, model.owned_by) for model in client.models.list()} == {
            (n, "OVMS") for n in ("org/a", "b", "c")
        }
        assert client.models.retrieve("org/a").id == "org/a"
        for route in ("chat/completions", "completions", "embeddings", "rerank"):
            assert post(manager, f"/{prefix}/{route}", model="b").json["path"] == f"/v1/{route}"
        assert post(manager, f"/{prefix}/tokenize", model="b").json["path"] == "/tokenize"
    assert post(manager, model="b", stream=True).text.endswith("data: [DONE]\n\n")
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/org%2Fa/ready", "/v2/models/b/versions/1/ready"):
        assert (manager.get(path).status, manager.get(path).text) == (200, "")
    assert manager.get("/v2").json.keys() == {"name", "version"}
    assert flags(manager, "b")["--model"] == str(repository / "elsewhere/b") and flags(manager, "c")["--embeddings"]

    for reply, status, text in [
        (manager.get("/v1/models/b/versions/2"), 404, "Model with requested name is not found"),
        (manager.get("/v2/models/d/ready"), 404, "not found"),
        (manager.get("/v3/models/d"), 404, "Model not found"),
        (manager.get("/metrics"), 404, "Invalid request URL"),
        (manager.get("/v3/completions"), 405, "Invalid request URL"),
        (manager.request("POST", "/v3/completions", "{"), 412, "line 1"),
        (post(manager), 412, "`model`"),
        (post(manager, model=1), 412, "`model`"),
        (post(manager, model="b", stream="yes"), 412, "`stream`"),
        (post(manager, model="org/b"), 404, "Mediapipe graph definition with requested name is not found"),
    ]:
        assert reply.status == status and text in reply.json["error"], reply.text
    assert sorted(repository.rglob("*")) == before


def test_a_broken_model_says_why_and_the_others_serve(manager, repository):
    graphs = {
        "unquoted": ('plugin_config: {"A": "u8"},', "graph.pbtxt:14:22", "`plugin_config`", "in single quotes"),
        "nested": ('plugin_config: "{"A": "u8"}"', "graph.pbtxt:14:", "in single quotes"),
        "json": ("plugin_config: '{A: 1}'", "14:22", "no JSON object"),
        "misspelt": ("cache_sise: 1", "14:7", "did you mean `cache_size`"),
        "negative": ("cache_size: -1", "14:19", "whole number"),
        "twice": ("cache_size: 1 cache_size: 2", "14:21", "twice"),
        "eviction": ("cache_eviction_config { start_size: 32 }", "`recent_size` is missing"),
        "vision": ("pipeline_type: VLM", "vision model"),
    }
    expected = {name: texts for name, (options, *texts) in graphs.items() if add(repository / name, options)}
    add(repository / "good")
    add(repository / "images", kind=LLM.replace("HttpLLMCalculator", "ImageGenCalculator"))
    add(repository / "partial").joinpath("openvino_tokenizer.xml").unlink()
    (repository / "resnet/1").mkdir(parents=True)
    expected |= {"images": ["ImageGenCalculator"], "partial": ["openvino_tokenizer.xml"], "resnet": ["classic"]}
    expected |= {"absent": ["no graph at", "base_path"]}
    manager.ovms("--config_path", write_config(repository, "good", *expected, pipeline_config_list=[{"name": "dag"}]))

    for name, texts in {**expected, "dag": ["pipeline"]}.items():
        state, code, message = manager.ovms_status(name)
        assert (state, code) == ("LOADING", "FAILED_PRECONDITION") and all(text in message for text in texts), message
        assert post(manager, model=name).json == {"error": message}
    assert post(manager, model="good").status == 200
    assert [model["id"] for model in manager.get("/v3/models").json["data"]] == ["good"]

    add(repository / "unquoted", """plugin_config: '{"A": "u8"}'""")
    add(repository / "partial")
    eventually(lambda: manager.ovms_status("unquoted") == manager.ovms_status("partial") == AVAILABLE)
    assert len(manager.events("start", "good")) == 1


def test_a_graph_that_goes_bad_leaves_its_model_available_and_says_why(manager, repository):
    add(repository / "a")
    manager.ovms("--config_path", write_config(repository, "a"), "--file_system_poll_wait_seconds", 0)
    add(repository / "a", "cache_sise: 1")
    assert manager.request("POST", "/v1/config/reload").status == 201
    state, code, message = manager.ovms_status("a")
    assert (state, code) == ("AVAILABLE", "FAILED_PRECONDITION") and "did you mean `cache_size`" in message
    assert post(manager, model="a").status == 200 and len(manager.events("start")) == 1


def test_reload_with_polling_off(manager, repository):
    for name in "abc":
        add(repository / name)
    manager.ovms("--config_path", config := write_config(repository, "a", "b"), "--file_system_poll_wait_seconds", 0)
    assert manager.request("POST", "/v1/config/reload").status == 200
    write_config(repository, "a", "c")
    add(repository / "a", "# a comment")
    reply = manager.request("POST", "/v1/config/reload")
    states = {name: status["model_version_status"][0]["state"] for name, status in reply.json.items()}
    assert (reply.status, states) == (201, {"a": "AVAILABLE", "b": "END", "c": "AVAILABLE"})
    assert len(manager.events("start", "a")) == 2 and "Mediapipe is retired" in post(manager, model="b").json["error"]
    config.write_text('{"model_config_list": [],\n  "unknown": 1}')
    reply = manager.request("POST", "/v1/config/reload")
    assert reply.status == 412 and "config.json:2:" in reply.json["error"] and "`unknown`" in reply.json["error"]
    config.unlink()
    assert manager.request("POST", "/v1/config/reload").status == 500
    assert post(manager, model="a").status == 200


def test_options_reach_the_worker_or_are_reported(manager, repository):
    options = """device: "gpu.1" cache_size: 3 max_num_seqs: 7 enable_prefix_caching: t dynamic_split_fuse: False
        plugin_config: '{"A": 1, "CPU_THROUGHPUT_STREAMS": 2}'
        tool_parser: "gptoss" reasoning_parser: "qwen3" block_size: 16 max_tokens_limit: 9
        draft_models_path: "small" draft_cache_size: 2 sparse_attention_config < mode: XATTENTION >"""
    add(repository / "a", options)
    entry = {"config": {"name": "a", "target_device": "NPU", "idle_unload_timeout_seconds": 1}}
    monitoring = {"metrics": {"enable": True}}
    config = write_config(repository, model_config_list=[entry], monitoring=monitoring)
    manager.ovms(
        "--config_path", config, "--port", 9000, "--cache_dir", "/compiled", "--log_path", manager.folder / "copy"
    )
    found = flags(manager, "a")
    assert (
        found.items()
        >= {"--device": "GPU.1", "--cache-size": "3", "--max-num-seqs": "7", "--tool-parser": "none"}.items()
    )
    assert (found["--enable-prefix-caching"], found["--draft-models-path"]) == (True, str(repository / "a/small"))
    assert [json.loads(found[f"--{name}-config"]) for name in ("plugin", "scheduler", "draft-scheduler")] == [
        {"A": 1, "NUM_STREAMS": "2", "CACHE_DIR": "/compiled"},
        {"dynamic_split_fuse": False, "sparse_attention_config": {"mode": "XATTENTION"}},
        {"cache_size": 2},
    ]
    warnings = manager.get("/v1/config").json["a"]["model_version_status"][0]["warnings"]
    assert [warning.split("`")[1] for warning in warnings] == ["target_device", "block_size: 16", "tool_parser: gptoss"]
    assert all(text in (manager.folder / "copy").read_text() for text in [*warnings, "no gRPC"])
    manager.wait_for("a", state="stopped")
    assert manager.ovms_status("a") == AVAILABLE and post(manager, model="a").status == 200
    assert "weightlift_starts_total" in manager.get("/metrics").text


def add_version(folder):
    folder.mkdir(parents=True)
    for name in ("model.xml", "model.bin"):
        (folder / name).write_bytes(b"\1" * 5000)
    return folder


def test_graphs_for_reranking_and_earlier_graphs_reach_the_worker(manager, repository):
    add(repository / "rerank", "max_allowed_chunks: 7 max_position_embeddings: 64", RERANK)
    keys = {"target_device": "gpu", "plugin_config": {"NUM_STREAMS": 2}}
    pinned = {"model_version_policy": {"specific": {"versions": [2]}}}
    for folder in (
        write_earlier_graph(repository / "embed", "Embeddings", "normalize_embeddings: false", **keys),
        write_earlier_graph(repository / "rank", "Rerank", **pinned),
        write_earlier_graph(repository / "listed", "Rerank"),
    ):
        for version in ("tokenizer/1", "model/2", "model/10"):
            add_version(folder / version)
    (repository / "listed/subconfig.json").unlink()
    write_earlier_graph(repository / "empty", "Embeddings")
    entries = [{"name": name} for name in ("rerank", "embed", "rank", "listed", "empty")]
    entries += [{"name": f"the_{part}", "base_path": f"listed/{part}"} for part in ("model", "tokenizer")]
    manager.ovms("--config_path", write_config(repository, model_config_list=[{"config": it} for it in entries]))

    expected = {
        "rerank": {"--rerank": True, "--max-allowed-chunks": "7", "--max-model-len": "64"},
        "embed": {
            "--embeddings": True,
            "--no-normalize": True,
            "--model": str(repository / "embed/model/10"),
            "--tokenizer": str(repository / "embed/tokenizer/1/model.xml"),
            "--device": "GPU",
            "--plugin-config": '{"NUM_STREAMS":"2"}',
        },
        "rank": {"--rerank": True, "--model": str(repository / "rank/model/2"), "--device": "CPU"},
        "listed": {"--model": str(repository / "listed/model/10")},
    }
    for name, wanted in expected.items():
        assert manager.ovms_status(name) == AVAILABLE and flags(manager, name).items() >= wanted.items()
        assert "warnings" not in manager.get("/v1/config").json[name]["model_version_status"][0]
    assert "empty/model has no folder for the version of `the_model`" in manager.ovms_status("empty")[2]


def test_flags_that_do_nothing_here_are_accepted_and_say_why(manager, repository):
    given = {
        "--allowed_media_domains example.com": "only text",
        "--cpu_extension /lib/layers.so": "no custom layers",
        "--allowed_origins *": "CORS",
        "--weight-format int4": "no model is converted",
        "--mean -1": "classic models",
        "--stateful": "classic models",
        "--default_resolution 512x512": "images",
        "--vocoder org/name": "speech",
        "--grpc_workers 2": "no gRPC",
    }
    manager.ovms("--model_name", "m", "--model_path", add(repository / "m"), *" ".join(given).split())
    assert manager.ovms_status("m") == AVAILABLE
    for words, reason in given.items():
        (line,) = (line for line in manager.log.splitlines() if f"{words.split()[0]} is ignored" in line)
        assert reason in line


def test_a_repository_is_configured_listed_and_served(manager, repository, monkeypatch):
    add(repository / "org/a").joinpath("graph.pbtxt").unlink()
    add(repository / "b")
    add_version(repository / "resnet/1")
    monkeypatch.setenv("OVMS_MODEL_REPOSITORY_PATH", str(repository))
    command("ovms", "--configure", "--model_path", repository / "org/a", "--task", "rerank", check=True)
    assert command("ovms", "--list_models", check=True).stdout == "b\norg/a\nresnet\n"

    config = repository / "config.json"
    command("ovms", "--add_to_config", "--model_name", "org/a", check=True)
    config.chmod(0o640)
    command("ovms", "--add_to_config", "--config_path", config, "--model_name", "c", "--model_path", "b", check=True)
    command("ovms", "--add_to_config", config, "--model_name", "b", check=True)
    assert "has `b` already" in command("ovms", "--add_to_config", "--model_name", "b").stderr
    command("ovms", "--remove_from_config", "--model_name", "b", check=True)
    assert config.stat().st_mode & 0o777 == 0o640
    manager.ovms("--config_path", config)
    assert {name: manager.ovms_status(name) for name in manager.models()} == {"org/a": AVAILABLE, "c": AVAILABLE}
    assert flags(manager, "org/a")["--rerank"] and flags(manager, "c")["--model"] == str(repository / "b")


def test_files_as_people_save_them_read_as_clean_ones(manager, repository):
    add(repository / "clean", 'device: "CPU" cache_size: 2 enable_prefix_caching: true pipeline_type: LM_CB')
    options = 'device: " cpu " Cache_Size: "2"; enable_prefix_caching: True, pipeline_type: lm_cb tool_parser: ""'
    graph = add(repository / "odd dir/m", options) / "graph.pbtxt"
    graph.write_bytes(graph.read_text().replace("\n", "\r\n").replace("  ", "\t").encode("utf-16"))
    entries = [{"config": {"name": "clean"}}, {"config": {"name": " odd ", "base_path": ".\\odd dir\\m\\"}}]
    text = json.dumps({"model_config_list": entries}, indent=2).replace("\n", "\r\n")
    (repository / "config.json").write_bytes(text.encode("utf-8-sig"))
    (repository / "key").write_bytes(" sesame \r\nnot this\r\n".encode("utf-8-sig"))
    manager.ovms("--config_path", repository / "config.json", "--api_key_file", repository / "key")
    own = dict.fromkeys(("--model", "--served-model-name", "--loader", "--uds"))
    assert flags(manager, "odd") | own == flags(manager, "clean") | own
    assert post(manager, model="odd", headers={"Authorization": "Bearer sesame"}).status == 200
    refused = post(manager, model="odd")
    assert refused.status == 401 and "API key" in refused.json["error"]
    assert manager.get("/v3/models").status == 200


def test_one_model_takes_its_graph_from_the_flags(manager, repository):
    add(repository / "m").joinpath("graph.pbtxt").unlink()
    given = [
        "--task",
        "text_generation",
        "--cache_size",
        "4",
        "--kv_cache_precision",
        "u8",
        "--dynamic_split_fuse=false",
    ]
    manager.ovms("--model_name", "chat", "--model_path", repository / "m", *given)
    expected = {"--cache-size": "4", "--plugin-config": '{"KV_CACHE_PRECISION":"u8"}', "--enable-prefix-caching": True}
    assert flags(manager, "chat").items() >= expected.items() and not (repository / "m/graph.pbtxt").exists()


def test_a_source_model_is_pulled_once_and_then_served(manager, repository, hub):
    hub.commit("org/m", {**FILES, "config.json": b"{}"})
    where = ["--source_model", "org/m", "--model_repository_path", repository]
    command("ovms", "--pull", *where, "--max_num_seqs", "5", check=True)
    assert {path.name for path in (repository / "org/m").iterdir()} >= {*FILES, "config.json", "graph.pbtxt"}
    hub.reset()
    graph = (repository / "org/m/graph.pbtxt").read_text()
    for more, expected in (([], "5"), (["--max_num_seqs", "6", "--rest_bind_address", "127.0.0.1, 127.0.0.2"], "6")):
        manager.ovms(*where, *more)
        assert manager.ovms_status("org/m") == AVAILABLE and flags(manager, "org/m")["--max-num-seqs"] == expected
        manager.stop()
    assert not hub.log and (repository / "org/m/graph.pbtxt").read_text() == graph and "//127.0.0.2:" in manager.log


@pytest.mark.parametrize(
    ("args", "config", "text"),
    [
        ("--port 9000 --config_path config.json", "{}", "no gRPC"),
        ("--rest_port 1", "", "no model is given"),
        ("--rest_port 1 --config_path config.json --cache_size 1", "{}", "cannot be used with"),
        ("--rest_port 1 --config_path config.json", "{}", "no `model_config_list`"),
        ("--rest_port 1 --config_path config.json", '{"model_config_list": [\n{"name": "a"}]}', "config.json:2:7"),
        ("--rest_port 1 --config_path config.json", '{"model_config_list": [],\n}', "no comma after"),
        ("--rest_port 1 --model_name a --model_path a --task text2speech", "", "`text2speech` is not served"),
        ("--rest_port 1 --config_path config.json --model_name a", "{}", "cannot be used with"),
        ("--add_to_config --model_name a", "", "give --config_path"),
        ("--add_to_config --config_path config.json --model_name a", "{", "config.json:1:1"),
        ("--remove_from_config . --model_name a", '{"model_config_list": []}', "has no model `a`"),
        ("--configure --model_path . --cache_size many", "", "whole number"),
        ("--list_models --model_repository_path absent", "", "is not a folder"),
        ("--rest_port 1 --model_name ../a --model_path a", "", "`..` part"),
        ("--pull --source_model ../a --model_repository_path .", "", "`..` part"),
    ],
)
def test_a_wrong_start_says_what_to_change(tmp_path, args, config, text):
    (tmp_path / "config.json").write_text(config)
    done = command("ovms", "--rest_bind_address", "127.0.0.1", *args.split(), cwd=tmp_path, timeout=60)
    assert done.returncode in (1, 2) and text in done.stderr, done.stderr
