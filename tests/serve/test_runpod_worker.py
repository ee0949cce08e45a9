"""Both modes of `weightlift runpod`, with RunPod's real SDK and a scripted vLLM."""

import json
import os
import signal
import urllib.request

import pytest
from serve.job_service import KEY, JobService, streamed_text
from servers import FileServer, free_port, point_aws_at, save_model
from support import eventually

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def worker(manager, monkeypatch):
    manager.install("vllm", "1.0+cpu")
    # The SDK needs the real ones.
    for name in ("fastapi", "uvicorn"):
        (manager.site / name / "__init__.py").unlink()
    own = {"PYTHONPATH": manager.site, "BASE_PATH": manager.folder / "volume", "MODEL_NAME": manager.safetensors()}

    def start(*args, **variables):
        variables = {name: str(value) for name, value in {**own, "SERVED_MODEL_NAME": "chat", **variables}.items()}
        return manager.launch("runpod", "--host", "127.0.0.1", *args, env=os.environ | variables, cwd=manager.folder)

    return start


@pytest.fixture
def jobs(serve):
    return serve(JobService())


def test_every_shape_of_input_and_the_current_shapes_of_output(worker, jobs, manager):
    worker(**jobs.variables)
    for given, path, body in [
        ({"openai_input": {"messages": MESSAGES}}, "/v1/chat/completions", {"messages": MESSAGES}),
        ({"openai_route": "/v1/embeddings", "openai_input": {"input": "a"}}, "/v1/embeddings", {"input": "a"}),
        ({"route": "/tokenize", "body": {"prompt": "a"}}, "/tokenize", {"prompt": "a"}),
        ({"prompt": "a", "sampling_params": {"n": 2}}, "/v1/completions", {"prompt": "a", "n": 2, "stream": False}),
        ({"messages": MESSAGES, "prompt": "a"}, "/v1/chat/completions", {"messages": MESSAGES, "stream": False}),
        (
            {"prompt": "Hi", "apply_chat_template": True},
            "/v1/chat/completions",
            {"messages": MESSAGES, "stream": False},
        ),
    ]:
        (reply,) = jobs.output(**given)
        assert (reply["path"], reply["body"]) == (path, {**body, "model": "chat"})
    assert jobs.output(openai_route="/v1/models")[0]["data"][0]["id"] == "chat"
    assert streamed_text(jobs.output(messages=MESSAGES, stream=True)) == "onetwo"

    for text, given in [
        ("has none of", {"text": "a"}),
        ("`sampling_params` is not an object", {"prompt": "a", "sampling_params": 1}),
        ("did you mean `chat`", {"openai_input": {"model": "chats"}}),
        ("HTTP 400", {"openai_input": {"status": 400}}),
        ("no route POST /sleep", {"route": "/sleep", "method": "post"}),
        ("no route POST /api/models/chat/unload", {"route": "/api/models/chat/unload", "method": "POST"}),
        ("no route GET /@127.0.0.1", {"route": "@127.0.0.1"}),
    ]:
        assert text in (error := jobs.error(**given)) and "worker_error" in error
    assert KEY not in manager.log and len(manager.events("start")) == 1


def test_the_older_shapes_of_output(worker, jobs):
    settings = {"WEIGHTLIFT_RUNPOD_OUTPUT": "tokens", "RAW_OPENAI_OUTPUT": "false", "DEFAULT_BATCH_SIZE": 5}
    worker(**jobs.variables, **settings, DEFAULT_MIN_BATCH_SIZE=1, DEFAULT_BATCH_SIZE_GROWTH_FACTOR=3)
    assert jobs.output(prompt="a") == [{"choices": [{"tokens": ["chat to None"]}], "usage": {"input": 3, "output": 2}}]
    words = {"words": list("abcdefghijk")}
    for sizes, expected in (({}, ["a", "bcd", "efghi", "jk"]), ({"min_batch_size": 4}, ["abcd", "efghi", "jk"])):
        items = jobs.output(prompt="a", stream=True, sampling_params=words, **sizes)
        assert [item["choices"] for item in items] == [[{"tokens": list(letters)}] for letters in expected]
    lists = jobs.output(openai_input={"stream": True, **words})
    assert [len(chunks) for chunks in lists] == [1, 3, 5, 2] and lists[0][0]["choices"][0]["delta"] == {"content": "a"}


def test_jobs_run_together_a_crash_fails_its_job_and_sigterm_finishes_the_rest(worker, jobs, manager):
    worker(**jobs.variables)
    with manager.holding("stream"):
        name = jobs.submit({"prompt": "a", "stream": True})
        eventually(lambda: jobs.chunks[name])
        os.kill(manager.events("start")[0]["pid"], signal.SIGKILL)
        assert "killed by SIGKILL" in jobs.result(name)["error"]
    with manager.holding("reply"):
        names = [jobs.submit({"prompt": "a"}) for _ in range(3)]
        manager.wait_event("request", count=4)
        manager.process.terminate()
    assert all("output" in jobs.result(name) for name in names) and manager.process.wait(60) == 0


def test_a_model_that_can_never_start_fails_each_job_and_an_unlucky_worker_takes_none(worker, jobs, manager):
    worker(**jobs.variables, MODEL_NAME=manager.folder / "absent")
    assert "absent" in jobs.error(prompt="a")
    manager.stop()
    worker(**jobs.variables, VLLM_EXTRA_ARGS="--say 'ValueError: No available memory for the cache blocks' --exit 1")
    assert "--max-model-len" in jobs.error(prompt="a")
    manager.stop()
    jobs.reset()
    worker(**jobs.variables, VLLM_EXTRA_ARGS="--say 'torch.OutOfMemoryError: CUDA out of memory' --exit 1")
    assert manager.process.wait(60) == 1 and "error[out_of_memory]" in manager.log.splitlines()[-2]
    assert not any("job-take" in request.path for request in jobs.log)


def test_a_test_input_really_runs(worker, jobs, manager):
    quiet = {name: value for name, value in jobs.variables.items() if "SKIP" in name}
    worker("--", "--test_input", json.dumps({"input": {"prompt": "a"}}), **quiet)
    assert manager.process.wait(60) == 0 and len(manager.events("request")) == 1


def test_a_load_balancer_is_told_starting_healthy_or_why_not(worker, manager, serve, monkeypatch):
    point_aws_at(monkeypatch, serve(FileServer(manager.folder)).url)
    (manager.folder / "volume").mkdir()
    save_model(manager.folder / "bucket/weights")
    with manager.holding("start"):
        worker(
            PORT=free_port(),
            PORT_HEALTH=(health := free_port()),
            TENSORIZER_URI="s3://bucket/weights",
            HF_TOKEN=" 'a1' ",
            VLLM_API_KEY="sesame",
        )
        start = manager.wait_event("start")
        assert manager.get("/ping").status == urllib.request.urlopen(f"http://127.0.0.1:{health}/ping").status == 204
        # The weights are fetched to the volume while the engine starts.
        eventually(lambda: any((manager.folder / "volume/weightlift").rglob("checksums")))
    eventually(lambda: manager.get("/ping").status == 200)
    assert [manager.chat("chat", headers={"Authorization": f"Bearer {key}"}).status for key in ("sesame", "")] == [
        200,
        401,
    ]
    assert start["args"][1] == str(manager.folder / "bucket/model") and "s3://bucket/weights" in str(start["args"])
    assert start["env"]["HF_TOKEN"] == "a1"
    manager.stop()

    worker(PORT=free_port(), HEALTH_CHECK_PATH="{up}", MODEL_NAME="s3://bucket/absent")
    eventually(lambda: manager.get("/{up}").status != 204)
    manager.get("/{up}").error(503, "not_found", "s3://bucket/absent")
