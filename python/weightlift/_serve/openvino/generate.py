"""/v1/chat/completions and /v1/completions."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any

from ..worker.fields import Fields, Refused, unsupported
from ..worker.http import Routes, last_line
from . import files, output, pipeline, tools
from .answer import Answer, Model
from .batcher import Batcher
from .grammar import GrammarChecker


class TextGenerator:
    """Serves a model that generates text."""

    def __init__(self, args: argparse.Namespace) -> None:
        built = pipeline.build(args)
        self.tokenizer = built.get_tokenizer()
        self.context = files.context_length(args)
        defaults = built.get_config()
        self.model = Model(args, self.context, self.tokenizer, defaults, Batcher(built), GrammarChecker(args.model))
        template = self.tokenizer.get_original_chat_template()
        self.form = tools.tool_parser_for(args.tool_parser, template)
        self.marks = output.marks_for(args.reasoning_parser, template)
        if args.enable_tool_guided_generation and not (self.form and self.form.around):
            print("warning: guided generation is not honoured with this tool parser", file=sys.stderr)

    def routes(self) -> Routes:
        return {"/v1/chat/completions": self.chat, "/v1/completions": self.complete}

    def chat(self, fields: Fields, has_disconnected: Callable[[], bool]) -> Any:
        messages = [_message(message) for message in fields.take("messages", list, "a list", [])]
        if not messages:
            raise Refused("there are no `messages`", 'give some, such as [{"role": "user", "content": "Hello"}]')
        if not self.tokenizer.chat_template:
            hint = "use /v1/completions, or put a chat_template.jinja beside the model"
            raise Refused("the model has no chat template", hint, "unsupported")
        extra = fields.take("chat_template_kwargs", dict, "an object")
        asked = tools.Tools.asked(fields, self.form)
        try:
            prompt = self.tokenizer.apply_chat_template(
                messages, True, tools=asked and asked.listed, extra_context=extra
            )
        except RuntimeError as error:
            raise Refused(f"the chat template fails: {last_line(error)}", "check the messages' roles") from None
        return Answer(self.model, fields, [prompt], has_disconnected, (self.marks, asked)).reply()

    def complete(self, fields: Fields, has_disconnected: Callable[[], bool]) -> Any:
        if not (prompts := fields.texts("prompt")):
            raise Refused("there is no `prompt`", "give a string")
        return Answer(self.model, fields, prompts, has_disconnected, None).reply()


def _message(message: object) -> dict[str, Any]:
    """Validates a chat message, and converts it to the form that chat templates expect."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise Refused("a message has no `role`", 'write each as {"role": "user", "content": "Hello"}')
    content = message.get("content") or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise unsupported("content other than text")
    try:
        # The API gives a call's arguments as JSON text, and templates expect an object.
        for function in (call["function"] for call in message.get("tool_calls") or ()):
            if isinstance(function.get("arguments"), str):
                function["arguments"] = json.loads(function["arguments"] or "{}")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refused("a message's `tool_calls` are malformed", "send them back as they were returned") from None
    return {**{name: value for name, value in message.items() if value is not None}, "content": content}
