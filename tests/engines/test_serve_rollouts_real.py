"""Rollouts and adapters on real engines, under steady traffic."""

import shutil
import statistics

import pytest
from serve.traffic import Traffic
from served import copy_with_other_weights, write_lora

pytestmark = pytest.mark.timeout(1500)

MODELS = {"vllm": "chat", "llama.cpp": "chat-gguf"}
# A cached prefix is computed differently from a fresh one, which can change the text.
ARGS = {
    "vllm": ["--enforce-eager", "--max-model-len", "1024", "--no-enable-prefix-caching"],
    "llama.cpp": ["--ctx-size", "1024", "--no-cache-prompt", "--threads", "1"],
}
# An engine's threads spin while they wait for each other, so two engines that each take every core both crawl.
ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def text(client, model="chat"):
    return client.completions.create(model=model, prompt="The sea is", max_tokens=6, temperature=0).choices[0].text


def reload(manager):
    return manager.request("POST", "/api/reload")


@pytest.mark.parametrize("both_fit", [True, False], ids=["beside", "swap"])
@pytest.mark.parametrize("engine", MODELS)
def test_a_good_rollout_a_bad_one_and_a_rollback_fail_no_request(manager, real_model, tmp_path, engine, both_fit):
    first = f"s3://models/{real_model(MODELS[engine]).name}"
    second = copy_with_other_weights(real_model(MODELS[engine]), tmp_path / "second")
    server, size = ({}, {}) if both_fit else ({"memory": "7GiB"}, {"memory": "4GiB"})

    def configure(source, *args):
        model = {"source": source, "engine": engine, "args": [*ARGS[engine], *args], "env": ONE_THREAD, **size}
        manager.configure({"chat": model}, **server)

    configure(first)
    client = manager.start().client()
    old = text(client)
    with Traffic(lambda: text(client), pause=0.2) as traffic:
        traffic.next_answers(10)
        configure(second)
        assert (reply := reload(manager)).status == 200, reply.text
        new = traffic.next_answers()[0]

        configure(first, "--no-such-flag")
        reload(manager).error(422, "bad_config", "--no-such-flag", "the old one stays")
        assert traffic.next_answers() == [new] * 3

        configure(first)
        assert (reply := reload(manager)).status == 200, reply.text
        traffic.next_answers()
    times = [outcome.seconds for outcome in traffic.outcomes]
    print(f"{len(times)} requests: usually {statistics.median(times[:10]):.2f} s, at most {max(times):.2f} s")
    assert traffic.changes() == [old, new, old] and isinstance(new, str)
    assert ("its new version needs its memory" in manager.log) != both_fit
    shutil.rmtree(second)


def test_vllm_takes_and_drops_adapters_while_it_runs_and_a_bad_one_fails_alone(manager, real_model, tmp_path):
    for name in ("tuned", "broken"):
        write_lora(real_model("chat"), tmp_path / name, as_gguf=False)
    config = tmp_path / "broken/adapter_config.json"
    config.write_text(config.read_text().replace('"LORA"', '"LORA", "use_dora": true'))

    def configure(*names):
        model = {"source": "s3://models/chat", "args": [*ARGS["vllm"], "--enable-lora"], "aliases": ["default"]}
        manager.configure({"chat": {**model, "env": ONE_THREAD, "adapters": {name: tmp_path / name for name in names}}})

    configure()
    client = manager.start().client()
    plain = text(client)
    configure("tuned", "broken")
    reload(manager).error(422, "engine_failed", "`broken`", "DoRA")
    assert text(client, "tuned") != plain == text(client) == text(client, "default")
    manager.chat("broken").error(503, "engine_failed", "DoRA")

    configure()
    assert reload(manager).status == 200
    manager.chat("tuned").error(404, "not_found")
    assert text(client) == plain and len(manager.models()["chat"]["starts"]) == 1
