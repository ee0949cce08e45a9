"""The fields of a request that the real engines would ignore."""

import json
import subprocess

import pytest
from served import ENGINES

pytestmark = pytest.mark.timeout(900)

# These have no bearing on the answer.
HARMLESS = {"metadata", "prediction", "service_tier", "store", "user"}
UNUSED = """
import json
from transformers.cli.serving import chat_completion, completion, response
unused = {
    "/v1/chat/completions": chat_completion.UNUSED_CHAT_COMPLETION_FIELDS,
    "/v1/completions": completion.UNUSED_LEGACY_COMPLETION_FIELDS,
    "/v1/responses": response.UNUSED_RESPONSE_FIELDS,
}
print(json.dumps(unused, default=list))
"""


def test_transformers_honours_the_temperature_and_gets_no_field_that_it_ignores(manager, real_model):
    client = manager.serve({"chat": {"source": real_model("chat"), "engine": "transformers"}}).client()

    def text(**options):
        return client.completions.create(model="chat", prompt="Once", max_tokens=6, n=1, **options).choices[0].text

    assert text() == text(temperature=0) != text(temperature=2, seed=1) == text(temperature=2, seed=1)
    printed = subprocess.check_output([ENGINES / "transformers/bin/python", "-c", UNUSED])
    for route, names in json.loads(printed.splitlines()[-1]).items():
        for name in set(names) - HARMLESS:
            manager.request("POST", route, {"model": "chat", name: 2}).error(400, "unsupported", f"`{name}`")
