"""RunPod's real SDK and the Helm chart's plain mode, each with the real vLLM."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from forks import VLLM
from safetensors.torch import load_file
from serve.chart import as_process, render
from serve.job_service import JobService, streamed_text
from served import ENGINES, alone
from tensorizer import TensorSerializer

pytestmark = pytest.mark.timeout(900)

COUNT = {"prompt": "1, 2, 3, 4,", "sampling_params": {"temperature": 0, "max_tokens": 12}}
TEXT = " 5, 6, 7, 8,"
FLAGS = Path(__file__).parents[2] / "crates/weightlift-serve/src/compat/runpod/flags.rs"


@pytest.fixture
def start(manager, serve, tmp_path):
    def start(**variables):
        jobs = serve(JobService())
        (tmp_path / "volume").mkdir()
        variables |= {"PATH": f"{ENGINES}/vllm/bin:{os.environ['PATH']}", "BASE_PATH": str(tmp_path / "volume")}
        variables |= {"ENFORCE_EAGER": "1", "MAX_MODEL_LEN": "1024", "SWAP_SPACE": "4", "QUANTIZATION": "None"}
        manager.launch("runpod", env=os.environ | jobs.variables | variables, cwd=tmp_path)
        return jobs

    return start


def test_jobs_get_the_right_text_streamed_and_not(start, manager, tmp_path):
    jobs = start(MODEL_NAME="s3://models/chat", LOAD_FORMAT="auto", ENABLE_PREFIX_CACHING="False")
    assert jobs.output(**COUNT)[0]["choices"][0]["text"] == streamed_text(jobs.output(**COUNT, stream=True)) == TEXT
    ask = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 9,
    }
    text = jobs.output(openai_input=ask)[0]["choices"][0]["message"]["content"]
    assert "Paris" in text and streamed_text(jobs.output(openai_input={**ask, "stream": True})) == text
    assert "max_tokens" in jobs.error(openai_input={**ask, "max_tokens": 5000})
    assert "weightlift read" in manager.log
    assert sum(path.stat().st_size for path in (tmp_path / "volume").rglob("*")) > 250e6


def test_a_tensorizer_uri_with_the_older_shapes(start, real_model, tmp_path):
    writer = TensorSerializer(tmp_path / "model.tensors")
    writer.write_state_dict(load_file(real_model("chat") / "model.safetensors"))
    writer.close()
    jobs = start(
        MODEL_NAME="s3://models/chat", TENSORIZER_URI=str(tmp_path / "model.tensors"), WEIGHTLIFT_RUNPOD_OUTPUT="tokens"
    )
    assert jobs.output(**COUNT) == [{"choices": [{"tokens": [TEXT]}], "usage": {"input": 11, "output": 12}}]
    items = jobs.output(**COUNT, stream=True)
    assert "".join(token for item in items for token in item["choices"][0]["tokens"]) == TEXT
    assert items[-1]["usage"] == {"input": 11, "output": 12}
    assert sum(path.stat().st_size for path in (tmp_path / "volume").rglob("*")) < 50e6


def test_each_variable_is_a_flag_of_its_kind_in_vllm_and_each_removed_one_is_not():
    code = """
import json
from vllm.entrypoints.cli.serve import FlexibleArgumentParser, make_arg_parser
actions = make_arg_parser(FlexibleArgumentParser())._actions
print(json.dumps({flag: action.nargs for action in actions for flag in action.option_strings}))
"""
    flags = json.loads(subprocess.check_output([ENGINES / "vllm/bin/python", "-c", code]).splitlines()[-1])
    rows = re.findall(r'\(\s*(\w+)(\("[^"]*"\))?,\s*"([A-Z0-9_\s\\]+)"', FLAGS.read_text())
    assert len(rows) > 20
    for kind, reason, names in rows:
        for name in (name.lower().replace("_", "-") for name in re.findall(r"\w+", names)):
            if "removed" in reason:
                assert f"--{name}" not in flags
            elif kind not in ("Internal", "Unused"):
                assert flags[f"--{name}"] == {"Switch": 0, "SwitchWithoutNegation": 0, "List": "+"}.get(kind), name
                assert (f"--no-{name}" in flags) == (kind == "Switch"), name
    # Any other flag is named as ignored when it is given as a variable, unless other programs have such a variable.
    known = {word.lower().replace("_", "-") for word in re.findall(r"[A-Z0-9_]{3,}", FLAGS.read_text())}
    unknown = {flag[2:] for flag in flags if flag.startswith("--") and not flag.startswith("--no-")} - known
    assert unknown == {"config", "help", "master-addr", "master-port", "node-rank"}


def test_the_charts_command_for_plain_vllm_serves_and_drains(manager, tmp_path, monkeypatch):
    values = {"source": "s3://models/chat", "args": ["--enforce-eager", "--max-model-len", 1024]}
    objects = render(vllm=values, gpus=0, host="127.0.0.1", terminationGracePeriodSeconds=600)
    _, (program, *words), variables = as_process(objects, tmp_path)
    for name, value in (variables | VLLM).items():
        monkeypatch.setenv(name, value)
    ask, started = {"model": values["source"], "prompt": COUNT["prompt"]}, []
    with alone(ENGINES / "vllm/bin" / program, *words, on_start=started.append) as client:
        reply = client.completions.create(**ask, **COUNT["sampling_params"])
        stream = client.completions.create(**ask, max_tokens=64, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        started[0].terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    assert reply.choices[0].text == TEXT and any((tmp_path / "cache/weightlift").iterdir())
