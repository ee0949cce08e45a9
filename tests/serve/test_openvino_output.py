"""How the OpenVINO worker splits an answer into reasoning, content and tool calls."""

import json

import pytest

from weightlift._serve.openvino.output import REASONING_MARKERS, Splitter
from weightlift._serve.openvino.tools import TOOL_PARSERS, Tools, tool_parser_for
from weightlift._serve.worker.fields import Fields

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
LISTED = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "time")]
CALLS = [("weather", {"city": "1 {é}", "days": 2}), ("time", {})]
FIRST, SECOND = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS)
NAMED = '[TOOL_CALLS]weather[ARGS]{"city": "1 {é}", "days": 2}[TOOL_CALLS]time[ARGS]{}'
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n1 {é}\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>"
)


def split(text, form=None, marks=None, prompt=""):
    """The message, which must be the same however the text arrives."""
    tools, messages = form and Tools.asked(Fields({"tools": LISTED}), TOOL_PARSERS[form]), []
    for size in (1, 3, len(text)):
        splitter, message = Splitter(prompt, marks and REASONING_MARKERS[marks], tools), {}
        for at in range(0, len(text), size):
            for name, more in splitter.add(text[at : at + size], at + size >= len(text)).items():
                message[name] = message[name] + more if name in message else more
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [(it["function"]["name"], json.loads(it["function"]["arguments"])) for it in calls]
        messages.append(message)
    assert messages[0] == messages[1] == messages[2]
    return messages[0]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes3", f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}"),
        ("llama3", f"<|python_tag|>{FIRST}; {SECOND}".replace("arguments", "parameters")),
        ("phi4", f"functools[{FIRST}, {SECOND}]"),
        ("mistral", f"[TOOL_CALLS] [{FIRST}, {SECOND}]"),
        ("mistral", NAMED),
        ("devstral", NAMED),
        ("qwen3coder", XML),
        ("lfm2", '<|tool_call_start|>[weather(city="1 {é}", days=2), time()]<|tool_call_end|>'),
    ],
)
def test_each_form_of_call(form, text):
    assert split(text, form) == {"tool_calls": CALLS}
    expected = {"reasoning_content": "Hm.", "content": "I will look. ", "tool_calls": CALLS}
    assert split(f"<think>Hm.</think>\n\nI will look. {text}", form, "qwen3") == expected
    assert split(cut := text[:30], form) == {"content": cut}


def test_a_bare_object_is_a_call_only_if_it_names_a_tool():
    assert split(f" {FIRST}", "llama3") == split(f"[{FIRST}]", "mistral") == {"tool_calls": CALLS[:1]}
    for text in ('{"name": "Ada"}', "{ is a brace", "a <|python b"):
        assert split(text, "llama3") == {"content": text}


def test_reasoning():
    assert split("Hm.</think> Yes", marks="qwen3", prompt="a<think>\n") == {
        "reasoning_content": "Hm.",
        "content": "Yes",
    }
    assert split("<think>Hm </th", marks="qwen3") == {"reasoning_content": "Hm </th"}
    assert split("<|channel>thought\nHm<channel|>Yes", marks="gemma4") == {"reasoning_content": "Hm", "content": "Yes"}
    assert split(" <thing> </think>", marks="qwen3") == {"content": " <thing> </think>"}


def test_a_form_follows_from_the_chat_template_unless_it_is_named():
    assert tool_parser_for(None, "<tool_call> <parameter=") is TOOL_PARSERS["qwen3coder"]
    assert tool_parser_for(None, "<tool_call>") is TOOL_PARSERS["hermes3"]
    assert tool_parser_for("none", "<tool_call>") is tool_parser_for(None, "{{ messages }}") is None
