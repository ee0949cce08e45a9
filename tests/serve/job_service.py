"""A stand-in for RunPod's job service, as its SDK speaks to it."""

import json
import queue
from collections import defaultdict

from servers import Reply, Server, json_reply
from support import eventually

KEY = "rp_secret_key"


class JobService(Server):
    def __init__(self):
        self.waiting, self.chunks, self.results, self._count = queue.SimpleQueue(), defaultdict(list), {}, 0
        super().__init__()
        self.variables = {
            "RUNPOD_POD_ID": "pod",
            "RUNPOD_AI_API_KEY": KEY,
            "RUNPOD_WEBHOOK_GET_JOB": f"{self.url}/job-take/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{self.url}/job-stream/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{self.url}/job-done/$ID?gpu=none",
            "RUNPOD_WEBHOOK_PING": f"{self.url}/ping/$RUNPOD_POD_ID?gpu=none",
            # Without these, the SDK dials a public DNS server as it starts.
            "RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "true",
            "RUNPOD_SKIP_GPU_CHECK": "true",
        }

    def answer(self, request):
        assert request.headers["Authorization"] == KEY
        _, action, name = request.path.split("/")
        if action == "job-stream":
            self.chunks[name].append(json.loads(request.body)["output"])
        elif action == "job-done":
            self.results[name] = json.loads(request.body)
        elif action != "ping":
            try:
                job = (self.waiting if action.startswith("job-take") else queue.SimpleQueue()).get(timeout=0.3)
            except queue.Empty:
                return Reply(204)
            return json_reply([job] if action.endswith("batch") else job)
        return json_reply({})

    def submit(self, given):
        self._count += 1
        self.waiting.put({"id": (name := f"job-{self._count}"), "input": given})
        return name

    def result(self, name):
        return eventually(lambda: self.results.get(name), 300)

    def output(self, **given):
        """The output of a job, which must succeed and must equal what it streamed."""
        result = self.result(name := self.submit(given))
        assert result == {"output": self.chunks[name]}
        return result["output"]

    def error(self, **given):
        return self.result(self.submit(given))["error"]


def streamed_text(items):
    """The text in a job's server-sent events."""
    *events, last, _ = "".join(items).split("\n\n")
    assert last == "data: [DONE]"
    choices = (choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"])
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)
