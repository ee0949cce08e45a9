"""What `weightlift runpod` makes of the variables of each generation of RunPod's worker."""

import json
import os
import shlex

import pytest
from servers import save_model
from support import assert_same, command

import weightlift

SECRET = "hf_hunter2hunter2"


@pytest.fixture
def run(tmp_path):
    def run(*args, **variables):
        kept = {name: os.environ[name] for name in ("HOME", "HF_ENDPOINT") if name in os.environ}
        variables = {"MODEL_NAME": "Org/Model", "BASE_PATH": tmp_path / "volume", "PATH": "/nowhere", **variables}
        variables = {name: str(value) for name, value in variables.items() if value is not None}
        return command("runpod", *(args or ["--print-config", "--json"]), env=kept | variables, cwd=tmp_path)

    return run


class Plan:
    def __init__(self, done):
        assert done.returncode == 0, done.stderr
        self.json = json.loads(done.stdout)
        _, _, self.model, *words = self.json["command"]
        starts = [at for at, word in enumerate(words) if word.startswith("--")]
        self.flags = {words[a]: words[a + 1 : b] for a, b in zip(starts, [*starts[1:], None], strict=True)}
        assert len(self.flags) == len(starts)
        self.loader = json.loads(self.flags.pop("--model-loader-extra-config", ["{}"])[0])
        (self.name,), (self.format,) = self.flags.pop("--served-model-name"), self.flags.pop("--load-format")
        self.origins = {setting["name"]: setting["origin"] for setting in self.json["settings"]}
        self.values = {setting["name"]: setting["value"] for setting in self.json["settings"]}
        self.ignored = {item["name"]: item["reason"] for item in self.json["ignored"]}


@pytest.fixture
def plan(run):
    return lambda **variables: Plan(run(**variables))


def test_a_model_alone_loads_through_the_plugin(plan):
    found = plan()
    assert (found.model, found.name, found.format, found.flags, found.ignored) == ("Org/Model",) * 2 + (
        "weightlift",
        {},
        {},
    )
    assert found.loader["source"] == "Org/Model" and found.json["mode"] == "load-balancer"


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ({"ENFORCE_EAGER": "False", "TRUST_REMOTE_CODE": "0"}, "--no-enforce-eager --no-trust-remote-code"),
        ({"ENFORCE_EAGER": "1", "TRUST_REMOTE_CODE": ' "Yes"\r'}, "--enforce-eager --trust-remote-code"),
        ({"DISABLE_LOG_STATS": "false"}, ""),
        ({"QUANTIZATION": "None", "TOOL_CALL_PARSER": "", "TOKENIZER_NAME": " "}, ""),
        ({"GPU_MEMORY_UTILIZATION": "0.9", "DTYPE": "'BFloat16'"}, "--dtype bfloat16 --gpu-memory-utilization 0.9"),
        ({"MAX_MODEL_LEN": "0", "MAX_NUM_BATCHED_TOKENS": "0", "NUM_SPECULATIVE_TOKENS": "0"}, ""),
        ({"SEED": "0", "CPU_OFFLOAD_GB": "0"}, "--cpu-offload-gb 0 --seed 0"),
        ({"max_model_len": "8k", "enforce_eager": "false"}, "--no-enforce-eager --max-model-len 8k"),
        ({"max_model_len": "1", "MAX_MODEL_LEN": "4096.0"}, "--max-model-len 4096"),
        ({"MODEL_REVISION": "v2", "REVISION": "v1", "TOKENIZER_NAME": "a/b"}, "--revision v2 --tokenizer a/b"),
        ({"CUSTOM_CHAT_TEMPLATE": "{{ a }} $(b)"}, "--chat-template '{{ a }} $(b)'"),
        ({"LIMIT_MM_PER_PROMPT": "image=1, video=0"}, """--limit-mm-per-prompt '{"image":1,"video":0}'"""),
        ({"HF_OVERRIDES": """'{"a": [1]}'"""}, """--hf-overrides '{"a": [1]}'"""),
        (
            {"SPECULATIVE_MODEL": "a/b", "NUM_SPECULATIVE_TOKENS": "3", "NGRAM_PROMPT_LOOKUP_MAX": "0"},
            """--speculative-config '{"model":"a/b","num_speculative_tokens":3}'""",
        ),
        ({"SPECULATIVE_CONFIG": "{}", "SPECULATIVE_METHOD": "ngram"}, "--speculative-config {}"),
        ({"KV_CACHE_DTYPE": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2"),
        ({"SWAP_SPACE": "4", "DISABLE_LOG_REQUESTS": "1", "MAX_CONTEXT_LEN_TO_CAPTURE": "8"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "MAX_PARALLEL_LOADING_WORKERS": "1"}, "--tensor-parallel-size 4"),
        (
            {"RUNPOD_GPU_COUNT": "4", "PIPELINE_PARALLEL_SIZE": "2"},
            "--pipeline-parallel-size 2 --tensor-parallel-size 2",
        ),
        ({"RUNPOD_GPU_COUNT": "4", "TENSOR_PARALLEL_SIZE": "1"}, "--tensor-parallel-size 1"),
        (
            {
                "RUNPOD_GPU_COUNT": "4",
                "SEED": "1",
                "VLLM_EXTRA_ARGS": "-tp 2 --seed=2 --enforce-eager false --swap-space 4",
            },
            "--no-enforce-eager --seed 2 --tensor-parallel-size 2",
        ),
        ({"VLLM_EXTRA_ARGS": "--new-flag 'a b' -1"}, "--new-flag 'a b' -1"),
        ({"CONVERT": "embed", "VLLM_EXTRA_ARGS": "--convert none"}, "--convert none"),
        ({"CONVERT": "none", "MAMBA_CACHE_MODE": "None"}, "--convert none"),
        (
            {"VLLM_EXTRA_ARGS": """--chat-template ' "a" ' --config-format Mine --ignore-patterns a,b 'c d'"""},
            """--chat-template ' "a" ' --config-format Mine --ignore-patterns a,b 'c d'""",
        ),
        (
            {"QUANTIZATION": "awq", "VLLM_EXTRA_ARGS": "--max-model-len 0 -q None --response-role '' --seed -1"},
            "--max-model-len 0 --quantization None --response-role '' --seed -1",
        ),
        ({"HF_OVERRIDES": '{"limit": [0, Infinity]}'}, """--hf-overrides '{"limit": [0, Infinity]}'"""),
    ],
)
def test_variables_become_flags_or_are_named_as_ignored(plan, variables, flags):
    found = plan(**variables)
    assert [word for flag, values in found.flags.items() for word in (flag, *values)] == shlex.split(flags)
    accounted = " ".join([*found.origins.values(), *found.ignored])
    assert all(name in accounted for name in variables.keys() - {"CUDA_VISIBLE_DEVICES", "RUNPOD_GPU_COUNT"})


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("ENFORCE_EAGER", "ture", "not true or false"),
        ("MAX_MODEL_LEN", "4,096", "not a whole number"),
        ("GPU_MEMORY_UTILIZATION", "0,9", "with a point"),
        ("HF_OVERRIDES", "{'a': 1}", "double quotes"),
        ("LORA_MODULES", '[{"name": "a", "path": "b"}', "not JSON"),
        ("LORA_MODULES", '[{"name": "a"}]', "each with a path"),
        ("VLLM_EXTRA_ARGS", "--a 'b", "never closed"),
        ("VLLM_EXTRA_ARGS", "--api-key-file a", "is not passed"),
        ("PORT", "99999", "from 1 to 65535"),
        ("MODEL_NAME", "", "is not set"),
    ],
)
def test_a_bad_value_is_an_error_that_names_its_variable(run, name, value, text):
    done = run(**{name: value})
    assert done.returncode == 1 and name in done.stderr and text in done.stderr, done.stderr


def test_the_printed_text_is_a_command_with_no_secret_and_no_flag_that_is_not_passed(run):
    variables = {
        "HF_TOKEN": SECRET,
        "TENSORIZER_URI": "s3://bucket/model.tensors",
        "MODEL_LOADER_EXTRA_CONFIG": '{"s3_secret_access_key": "hunter3", "num_readers": 8}',
        "KV_TRANSFER_CONFIG": '{"password": "hunter4"}',
        "LORA_MODULES": "a=https://user:hunter5@example.com/a?signature=hunter6",
        "VLLM_EXTRA_ARGS": "--hf-token hunter7 --a-token hunter8 --a.password hunter9 --b-key=hunter0 --swap-space 1",
        "CUSTOM_CHAT_TEMPLATE": "\x1b[2J",
        "MAX_MODEL_LENGTH": "1",
        "VLLM_API_KEY": "hunter",
    }
    text = run("--print-config", **variables).stdout
    assert "hunter" not in text + run(**variables).stdout and "\x1b" not in text
    assert "HF_TOKEN='***'" in text and "--hf-token" not in text and "--swap-space" not in text
    assert "did you mean MAX_MODEL_LEN?" in text and "num_readers" in text
    assert shlex.split(text.splitlines()[1])[3:6] == ["vllm", "serve", "Org/Model"]


def test_variables_that_do_nothing_are_listed_and_those_of_other_programs_are_not(plan):
    reasons = {
        "NUM_SCHEDULER_STEPS": "vLLM has removed it",
        "NUM_GPU_SHARD": "use TENSOR_PARALLEL_SIZE",
        "OPTIMIZATION_LEVEL": "put --optimization-level in VLLM_EXTRA_ARGS",
        "VLLM_DTYPE": "did you mean DTYPE?",
        "VLLM_RUNPOD_ENFORCE_EAGER": "did you mean ENFORCE_EAGER?",
        "vllm_extra_args": "did you mean VLLM_EXTRA_ARGS?",
        "S3_ENDPOINT_URL": "s3_endpoint in MODEL_LOADER_EXTRA_CONFIG overrides it",
    }
    loader = {"TENSORIZER_URI": "s3://a/b.tensors", "MODEL_LOADER_EXTRA_CONFIG": '{"s3_endpoint": "http://127.0.0.1"}'}
    found = plan(**dict.fromkeys([*reasons, "VLLM_LOGGING_LEVEL", "LANG", "MASTER_PORT"], "1"), **loader)
    assert found.ignored.keys() == reasons.keys() and not found.flags
    assert all(reason in found.ignored[name] for name, reason in reasons.items())
    assert plan(VLLM_EXTRA_ARGS="--optimization-level 1").flags == {"--optimization-level": ["1"]}


def test_a_yaml_file_may_have_keys_that_are_not_for_vllm(plan, tmp_path):
    yaml = "model: a/b\nvllm-release: v2.24.0 \nport: 8000\nconvert: none\nspeculative-config: '{\"a\":3}'\nmore: []\n"
    (tmp_path / "vllm.yaml").write_text(yaml)
    found = plan(VLLM_CONFIG_FILE="vllm.yaml", MODEL_NAME=None)
    assert found.flags == {"--convert": ["none"], "--speculative-config": ['{"a":3}']}
    assert found.ignored.keys() == {f"{key} in vllm.yaml" for key in ("vllm-release", "port", "more")}


def test_the_layers_and_their_origins(plan, tmp_path):
    yaml = "model: a/b\r\nseed: 1\r\ndtype: half\r\nenforce-eager: true\r\nhf_overrides: {a: 1}\r\nnew-flag: [x, z]\r\n"
    (tmp_path / "vllm.yaml").write_bytes(yaml.encode("utf-8-sig"))
    baked = {"MODEL_NAME": str(tmp_path), "QUANTIZATION": "awq", "MODEL_REVISION": None}
    (tmp_path / "baked.json").write_bytes(json.dumps(baked).encode("utf-8-sig"))
    files = {"VLLM_CONFIG_FILE": "vllm.yaml", "WEIGHTLIFT_RUNPOD_BAKED": "baked.json"}
    found = plan(**files, SEED=2, QUANTIZATION="gptq")
    assert (found.model, found.name) == (str(tmp_path), "Org/Model") and not found.ignored.keys() & files
    assert {flag: (*values, found.origins[flag]) for flag, values in found.flags.items()} == {
        "--dtype": ("half", "dtype in vllm.yaml"),
        "--enforce-eager": ("enforce-eager in vllm.yaml",),
        "--hf-overrides": ('{"a":1}', "hf_overrides in vllm.yaml"),
        "--new-flag": ("x", "z", "new-flag in vllm.yaml"),
        "--quantization": ("awq", "QUANTIZATION in baked.json"),
        "--seed": ("2", "SEED"),
    }
    assert plan(VLLM_CONFIG_FILE="vllm.yaml", MODEL_NAME=None).model == "a/b"
    for text, why in (
        ('{"MODEL_NAME": "/hidden", "TOKENIZER_NAME": "/hidden"}', "a volume may be mounted"),
        ("{", "not a JSON object"),
    ):
        (tmp_path / "baked.json").write_text(text)
        found = plan(**files)
        assert found.model == "Org/Model" and why in str(found.ignored) and "--tokenizer" not in found.flags


def test_a_lower_cased_cached_model_keeps_its_name_and_the_cache_is_on_the_volume(plan, tmp_path):
    assert not plan().loader["cache_dir"].startswith(str(tmp_path))
    snapshot = tmp_path / "volume/huggingface-cache/hub/models--org--model/snapshots/abc"
    save_model(snapshot)
    (snapshot / "config.json").write_text("{}")
    found = plan()
    assert (found.model, found.name) == (str(snapshot), "Org/Model")
    assert found.loader == {"source": str(snapshot), "cache_dir": str(tmp_path / "volume/weightlift")}
    assert plan(MODEL_REVISION="other").loader["revision"] == "other"
    next(snapshot.glob("*.safetensors")).unlink()
    assert plan().model == "Org/Model"


def test_load_formats_adapters_and_the_workers_own_settings(plan):
    assert plan(LOAD_FORMAT="auto").format == plan(LOAD_FORMAT="runai_streamer").format == "weightlift"
    assert plan(LOAD_FORMAT="pt").loader["format"] == "pytorch"
    assert plan(LOAD_FORMAT="bitsandbytes").flags == {"--quantization": ["bitsandbytes"]}
    assert plan(TENSORIZER_URI="/a/rank-%03d.tensors").loader["source"] == "/a/rank-%03d.tensors"
    nested = json.dumps({"tensorizer_config": {"tensorizer_uri": "s3://a/b.tensors"}})
    assert plan(LOAD_FORMAT="tensorizer", MODEL_LOADER_EXTRA_CONFIG=nested).loader["source"] == "s3://a/b.tensors"
    for given in ('[{"name": "a", "path": "o/a"}]', '{"name": "a", "path": "o/a", "base_model_name": "b"}', "a=o/a"):
        assert plan(LORA_MODULES=given).flags == {"--enable-lora": [], "--lora-modules": ['{"name":"a","path":"o/a"}']}
    own = {"RAW_OPENAI_OUTPUT": "true", "DEFAULT_MIN_BATCH_SIZE": "2", "DEFAULT_BATCH_SIZE_GROWTH_FACTOR": "4"}
    found = plan(RUNPOD_WEBHOOK_GET_JOB="set", OPENAI_SERVED_MODEL_NAME_OVERRIDE="chat", **own)
    assert (found.json["mode"], found.name, found.ignored) == ("queue", "chat", {})
    assert (found.values["min_batch_size"], found.values["batch_size_growth_factor"]) == ("2", "4")


def test_bake_puts_a_model_where_the_worker_finds_it(run, plan, hub, tmp_path):
    expected = save_model(tmp_path / "source")
    files = {path.name: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    hub.commit("Org/Model", files | {"config.json": b"{}", "tokenizer.json": b"1"}, "v1")
    hub.commit("Org/Words", {"tokenizer.json": b"2"})
    hub.repos["Org/Model"].gated = True
    baked = {"WEIGHTLIFT_RUNPOD_BAKED": tmp_path / "args.json"}
    given = {
        **baked,
        "MODEL_REVISION": "v1",
        "TOKENIZER_NAME": "Org/Words",
        "TOKENIZER_REVISION": "",
        "QUANTIZATION": "awq",
    }
    assert run("bake", "--dir", "models", **given).returncode == 1 and not (tmp_path / "args.json").exists()
    done = run("bake", "--dir", "models", HF_TOKEN=hub.TOKEN, **given)
    assert done.returncode == 0, done.stderr
    found = plan(MODEL_NAME=None, **baked)
    assert (found.name, found.flags["--quantization"]) == ("Org/Model", ["awq"])
    assert_same(weightlift.load(found.model), expected)
    assert (tmp_path / found.flags["--tokenizer"][0] / "tokenizer.json").read_text() == "2"
