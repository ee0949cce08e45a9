"""Takes jobs from RunPod's queue with its own SDK, and has the manager answer them."""

import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import AsyncIterator
from typing import Any


def _wait_for_model(url: str) -> None:
    """Waits until the model has started or failed to.

    After a transient failure the process exits, which leaves the jobs to other workers. After a permanent one this
    returns, so that each job fails with the reason.
    """
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        while True:
            with direct.open(f"{url}/ping") as reply:
                if reply.status == 200:
                    return
            time.sleep(0.02)
    except urllib.error.HTTPError as refusal:
        error = json.load(refusal)["error"]
        # A context that is too long for this GPU is too long for the endpoint's others, and each start is billed.
        if error["retryable"] and "for its KV cache" not in error["message"]:
            sys.exit("the model did not start, so this worker takes no jobs")


def main() -> None:
    import runpod

    from .jobs import Worker

    settings = json.loads(sys.argv.pop(1))
    worker = Worker(settings["url"], settings["model"], **settings["jobs"])

    async def stream(job: dict[str, Any]) -> AsyncIterator[Any]:
        async for item in worker.answer(job.get("input")):
            yield item

    async def whole(job: dict[str, Any]) -> Any:
        items = [item async for item in stream(job)]
        return next((item for item in items if isinstance(item, dict) and "error" in item), items)

    # The SDK's run of a single test job would pass without ever starting a generator.
    has_jobs = "RUNPOD_WEBHOOK_GET_JOB" in os.environ and not any(word.startswith("--test_input") for word in sys.argv)
    is_test = not has_jobs and "--rp_serve_api" not in sys.argv
    _wait_for_model(settings["url"])
    options = {"return_aggregate_stream": True, "concurrency_modifier": lambda _: worker.max_concurrency}
    runpod.serverless.start({"handler": whole if is_test else stream, **options})
