"""Ten minutes of traffic to real llama.cpp, with kills, freezes, reloads and outages."""

import contextlib
import os
import random
import signal
import statistics
import time
from collections import Counter
from pathlib import Path

import openai
import pytest
from serve.managed import descendants
from serve.traffic import Traffic
from served import copy_with_other_weights
from servers import FileServer, Reply, point_aws_at
from support import eventually

SECONDS = float(os.environ.get("WEIGHTLIFT_TEST_SOAK_SECONDS", "600"))
# With one slot and no cached prefix, a version always gives the same text.
ARGS = ["--ctx-size", "512", "--parallel", "1", "--no-cache-prompt", "--threads", "1"]


def text(client, model, stream=False):
    reply = client.completions.create(model=model, prompt="The sea is", max_tokens=6, temperature=0, stream=stream)
    return "".join(choice.text for chunk in (reply if stream else [reply]) for choice in chunk.choices)


def usage(pid):
    """The process's anonymous memory in KiB, and its number of descriptors."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]), len(os.listdir(f"/proc/{pid}/fd"))


def engines(manager):
    found = []
    for pid in descendants(manager.process.pid):
        with contextlib.suppress(OSError):
            found += [pid] * (Path(f"/proc/{pid}/comm").read_text().strip() == "llama-server")
    return found


class Troubles:
    """Each public method makes one kind of trouble. The model `fixed` never changes, and `moving` does."""

    def __init__(self, manager, store, versions):
        self._manager, self._versions, self._random = manager, versions, random.Random(0)
        self._is_store_down, self._extra_args = False, []
        store.hook(lambda request, reply: Reply(503), when=lambda request: self._is_store_down)

    def _configure(self, source="s3://bucket/moving.gguf", args=()):
        models = {
            "fixed": {"source": "s3://bucket/fixed.gguf", "args": ARGS},
            "moving": {"source": source, "args": [*ARGS, *self._extra_args, *args]},
        }
        self._manager.configure(models, stall_timeout="4s")

    def _reload(self):
        if (reply := self._manager.request("POST", "/api/reload")).status != 200:
            assert reply.json["error"]["hint"], reply.text

    def _signal(self, number):
        for pid in self._random.sample(found := engines(self._manager), min(len(found), 1)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _publish(self, name, version):
        (self._manager.folder / "next.gguf").unlink(missing_ok=True)
        os.link(self._versions[version], self._manager.folder / "next.gguf")
        (self._manager.folder / "next.gguf").replace(self._manager.folder / f"store/bucket/{name}.gguf")

    def kill(self):
        self._signal(signal.SIGKILL)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def replace_files(self):
        self._publish("moving", self._random.randrange(2))
        self._reload()

    def change_args(self):
        self._extra_args = ["--seed", str(self._random.randrange(1000))]
        self._configure()
        self._reload()

    def mistype(self):
        self._configure(**self._random.choice([{"source": "s3://bucket/typo.gguf"}, {"args": ["--typo"]}]))
        self._reload()
        time.sleep(2)
        self._configure()

    def restart_during_an_outage(self):
        self._is_store_down = True
        self._manager.act("fixed", "unload")
        assert (reply := self._manager.act("fixed", "load")).status == 200, reply.text
        self._is_store_down = False


@pytest.mark.timeout(SECONDS + 600)
def test_there_are_only_right_answers_and_explained_errors_and_nothing_leaks(manager, real_model, serve, monkeypatch):
    versions = [copy_with_other_weights(real_model("chat-gguf"), manager.folder / str(n), n) for n in range(2)]
    (manager.folder / "store/bucket").mkdir(parents=True)
    store = serve(FileServer(manager.folder / "store"))
    point_aws_at(monkeypatch, store.url)
    troubles = Troubles(manager, store, [folder / "model.gguf" for folder in versions])
    troubles._publish("fixed", 0)
    troubles._publish("moving", 1)
    troubles._configure()
    client, choose = manager.start().client(), random.Random(1).choice
    texts = [text(client, "fixed"), text(client, "moving")]
    assert texts[0] != texts[1]

    def ask():
        model = choose(["fixed", "moving"])
        try:
            answer = text(client, model, stream=choose([False, True]))
        except openai.APIError as error:
            assert error.body["hint"] and error.body["message"] and error.body["code"] != "internal"
            return f"explained: {error.body['code']}"
        assert answer in (texts[:1] if model == "fixed" else texts)
        return "right"

    kinds, done, samples = [name for name in vars(Troubles) if not name.startswith("_")], Counter(), []
    shared_before, end = set(os.listdir("/dev/shm")), time.monotonic() + SECONDS
    with Traffic(ask, clients=3, pause=0.1) as traffic:
        while time.monotonic() < end:
            for kind in random.Random(len(samples)).sample(kinds, len(kinds)):
                getattr(troubles, kind)()
                done[kind] += 1
                time.sleep(4)
                samples.append(usage(manager.process.pid))
                assert manager.get("/health").status == 200
                store.reset()
    answers = Counter(outcome.answer for outcome in traffic.outcomes)
    third = len(samples) // 3
    early, late = (
        [statistics.median(values) for values in zip(*part, strict=True)]
        for part in (samples[:third], samples[-third:])
    )
    print(f"troubles {dict(done)}\nanswers {dict(answers)}\nKiB and descriptors: {early} early, {late} late")

    assert [answer for answer in answers if not isinstance(answer, str)] == []
    assert late[0] < 1.1 * early[0] + 4096 and late[1] <= early[1] + 8
    assert all(manager.act(name, "load").status == 200 for name in ("fixed", "moving"))
    assert text(client, "fixed") == texts[0]
    eventually(lambda: len(engines(manager)) == 2)
    manager.stop()
    assert set(os.listdir("/dev/shm")) <= shared_before
