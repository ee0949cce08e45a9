"""The fields of a request that the real engines would ignore."""

import json
import subprocess

import pytest
from served import ENGINES, alone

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
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
# For each route, a request, and fields of which each asks for another answer.
IGNORED_BY_LLAMA_CPP = {
    "/completions": (
        {"prompt": "1, 2,", "max_tokens": 2},
        {"best_of": 2, "echo": True, "response_format": {"type": "json_object"}, "suffix": " 9, 10"},
    ),
    "/chat/completions": (
        {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        {
            "functions": [{"name": "f", "parameters": SCHEMA}],
            "modalities": ["audio"],
            "reasoning_effort": "no such effort",
            "tool_choice": {"type": "function", "function": {"name": "absent"}},
        },
    ),
    "/responses": (
        {"input": "Hi", "max_output_tokens": 2},
        {
            "background": True,
            "conversation": "absent",
            "include": ["message.output_text.logprobs"],
            "prompt": {"id": "absent"},
            "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
            "tool_choice": {"type": "function", "name": "absent"},
        },
    ),
}


def test_llama_cpp_gets_no_field_that_makes_no_difference_to_it(manager, real_model):
    model = real_model("chat-gguf") / "model.gguf"
    manager.serve({"chat": {"source": model, "args": ["--threads", "1"]}})
    with alone(ENGINES / "llama.cpp/bin/llama-server", "--model", model, "--threads", "1") as client:

        def answer(route, body):
            reply = client.post(route, cast_to=object, body=body | {"temperature": 0})
            return reply.get("choices") or [item["content"] for item in reply["output"]]

        for route, (body, fields) in IGNORED_BY_LLAMA_CPP.items():
            usual = answer(route, body)
            assert manager.request("POST", f"/v1{route}", body).status == 200
            for name, value in fields.items():
                assert answer(route, body | {name: value}) == usual, name
                manager.request("POST", f"/v1{route}", body | {name: value}).error(400, "unsupported", f"`{name}`")


def test_transformers_honours_the_temperature_and_gets_no_field_that_it_ignores(manager, real_model):
    client = manager.serve({"chat": {"source": real_model("chat"), "engine": "transformers"}}).client()

    def text(**options):
        return client.completions.create(model="chat", prompt="Once", max_tokens=6, n=1, **options).choices[0].text

    assert text() == text(temperature=0) != text(temperature=2, seed=1) == text(temperature=2, seed=1)
    printed = subprocess.check_output([ENGINES / "transformers/bin/python", "-c", UNUSED])
    for route, names in json.loads(printed.splitlines()[-1]).items():
        for name in set(names) - HARMLESS:
            manager.request("POST", route, {"model": "chat", name: 2}).error(400, "unsupported", f"`{name}`")
