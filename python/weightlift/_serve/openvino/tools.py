"""The forms in which models write tool calls. It imports nothing from OpenVINO."""

import ast
import contextlib
import json
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..worker.fields import Fields, Refused, unsupported

ToolCall = tuple[str, Any]
"""A function's name, and its arguments."""
Schemas = dict[str, dict[str, Any]]
"""The schema of each function's parameters."""


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    """Yields each JSON object or list in `text`, with the text between it and the previous one."""
    end = 0
    while found := re.compile(r"[{\[]").search(text, end):
        before = text[end : found.start()]
        value, end = json.JSONDecoder().raw_decode(text, found.start())
        yield before, value


def _parse_json(text: str, _: Schemas) -> Iterator[ToolCall]:
    """Parses calls written as JSON objects, each with a `name` and its `arguments` or `parameters`."""
    for _before, value in _json_values(text):
        for call in value if isinstance(value, list) else [value]:
            yield call["name"], call.get("arguments", call.get("parameters", {}))


def _parse_named(text: str, _: Schemas) -> Iterator[ToolCall]:
    """Parses calls written as `[TOOL_CALLS]name[ARGS]{...}`."""
    for name, arguments in _json_values(text.replace("[TOOL_CALLS]", "").replace("[ARGS]", "")):
        yield name.strip(), arguments


def _parse_mistral(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    return _parse_named(text, schemas) if "[ARGS]" in text else _parse_json(text.replace("[TOOL_CALLS]", ""), schemas)


def _parse_xml(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    """Parses calls written as `<function=name><parameter=key>value</parameter></function>`."""
    for name, body in re.findall(r"(?s)<function=([^>]+)>(.*?)</function>", text):
        arguments = dict(re.findall(r"(?s)<parameter=([^>]+)>\n?(.*?)\n?</parameter>", body))
        for key, value in arguments.items():
            if schemas.get(name, {}).get("properties", {}).get(key, {}).get("type", "string") != "string":
                with contextlib.suppress(ValueError):
                    arguments[key] = json.loads({"True": "true", "False": "false"}.get(value, value))
        yield name, arguments


def _parse_pythonic(text: str, _: Schemas) -> Iterator[ToolCall]:
    """Parses calls written in Python's syntax, with keyword arguments."""
    for listed in re.findall(r"(?s)<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|$)", text):
        parsed: Any = ast.parse(listed.strip(), mode="eval").body
        for call in getattr(parsed, "elts", [parsed]):
            yield ast.unparse(call.func), {word.arg: ast.literal_eval(word.value) for word in call.keywords}


@dataclass(frozen=True)
class Form:
    """The syntax in which one family of models writes tool calls."""

    mark: str
    """What the calls start with."""
    read: Callable[[str, Schemas], Iterator[ToolCall]]
    sign: str
    """Text whose presence in a chat template shows that the model uses this form."""
    bare: tuple[str, ...] = ()
    """An answer that starts with one of these may be tool calls even without `mark`."""
    around: tuple[str, str] | None = None
    """What comes before and after the arguments of a call to NAME, where generation can be held to that."""


# In the order in which their signs are looked for.
TOOL_PARSERS = {
    "qwen3coder": Form("<tool_call>", _parse_xml, "<parameter="),
    "hermes3": Form(
        "<tool_call>", _parse_json, "<tool_call>", (), ('\n{"name": NAME, "arguments": ', "}\n</tool_call>")
    ),
    "devstral": Form("[TOOL_CALLS]", _parse_named, "[ARGS]"),
    "mistral": Form("[TOOL_CALLS]", _parse_mistral, "[TOOL_CALLS]", ("[",)),
    "lfm2": Form("<|tool_call_start|>", _parse_pythonic, "<|tool_call_start|>"),
    "llama3": Form(
        "<|python_tag|>", _parse_json, "Environment: ipython", ("{",), ('{"name": NAME, "parameters": ', "}")
    ),
    "phi4": Form("functools", _parse_json, "functools", (), ('[{"name": NAME, "arguments": ', "}]")),
}
_FORCED = Form("", _parse_json, "")


def tool_parser_for(name: str | None, template: str) -> Form | None:
    """The named parser's form, or with no name, the one that the chat template uses."""
    return (
        TOOL_PARSERS.get(name)
        if name
        else next((form for form in TOOL_PARSERS.values() if form.sign in template), None)
    )


@dataclass(frozen=True)
class Tools:
    """The tools that one request offers the model, and how to parse its calls."""

    listed: list[dict[str, Any]]
    schemas: Schemas
    form: Form
    max_calls: int | None

    @staticmethod
    def asked(fields: Fields, form: Form | None) -> "Tools | None":
        """Reads the request's tool fields. Returns None if the model is not to call any."""
        listed = fields.take("tools", list, "a list", [])
        choice = fields.take("tool_choice", (str, dict), "a choice")
        is_parallel = fields.take("parallel_tool_calls", bool, "true or false", True)
        if choice == "none" or (not listed and choice in (None, "auto")):
            return None
        schemas = dict(map(_function, listed))
        match choice:
            case None | "auto" if form:
                return Tools(listed, schemas, form, None if is_parallel else 1)
            case None | "auto":
                hint = 'give the model a tool parser, or set `tool_choice` to "required"'
                raise Refused(
                    "`tools` cannot be honoured: the form of this model's calls is unknown", hint, "unsupported"
                )
            case "required" if schemas:
                return Tools(listed, schemas, _FORCED, 1)
            case {"function": {"name": str(name)}} if name in schemas:
                return Tools(listed, {name: schemas[name]}, _FORCED, 1)
        raise Refused("`tool_choice` names none of the `tools`", 'give "auto", "none", "required" or one of them')

    @property
    def forced_schema(self) -> dict[str, Any] | None:
        """The JSON schema of the whole answer if `tool_choice` forces a call, and otherwise None."""
        calls = ({"name": {"const": name}, "arguments": schema} for name, schema in self.schemas.items())
        shapes = [{"type": "object", "properties": call, "required": list(call)} for call in calls]
        # A `$ref` is resolved from the root, so the schemas' definitions are copied there.
        shared = {name: part for schema in self.schemas.values() for name, part in schema.get("$defs", {}).items()}
        return {"anyOf": shapes, "$defs": shared} if self.form is _FORCED else None

    def calls(self, text: str) -> list[dict[str, Any]]:
        """Parses the calls in `text`, in OpenAI's form.

        Returns none if any is malformed or cut short, and the text is then the answer's content.
        """
        try:
            found = [
                (name, json.dumps({**given}, ensure_ascii=False)) for name, given in self.form.read(text, self.schemas)
            ]
            if any(name not in self.schemas for name, _ in found) and not text.startswith(self.form.mark):
                return []
        except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
            return []
        functions = ({"name": str(name), "arguments": arguments} for name, arguments in found[: self.max_calls])
        return [{"id": uuid.uuid4().hex[:9], "type": "function", "function": function} for function in functions]


def _function(tool: object) -> tuple[str, dict[str, Any]]:
    """The name of a tool's function, and the schema of its parameters."""
    match tool:
        case {"function": {"name": str(name), "parameters": dict(schema)}} if schema:
            return name, schema
        case {"function": {"name": str(name)}}:
            return name, {"type": "object", "properties": {}}
    raise unsupported("`tools` other than functions with a name")
