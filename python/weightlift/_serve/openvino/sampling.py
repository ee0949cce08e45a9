"""Translates a request's sampling options to those of OpenVINO GenAI."""

import argparse
import json
import secrets
from typing import Any

import openvino_genai as genai

from ..worker.fields import Fields, Refused, unsupported
from .tools import Tools

_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class Sampling:
    """A request's validated sampling options, with the model's defaults for those that it leaves out."""

    def __init__(self, fields: Fields, defaults: Any, args: argparse.Namespace, tools: Tools | None) -> None:
        given = {name: fields.number(name, *bounds) for name, bounds in _RANGES.items()}
        given["top_k"] = fields.number("top_k", -1, 1 << 30, whole=True)
        self.options = {name: getattr(defaults, name) if value is None else value for name, value in given.items()}
        if self.options["top_k"] > 1 << 30:
            self.options["top_k"] = args.default_top_k
        # As in vLLM, -1 and 0 both mean no limit.
        if self.options["top_k"] <= 0:
            del self.options["top_k"]
        self.options |= {
            "do_sample": self.options["temperature"] > 0 and self.options["top_p"] > 0,
            "eos_token_id": defaults.eos_token_id,
            "stop_token_ids": defaults.stop_token_ids,
            "ignore_eos": fields.boolean("ignore_eos"),
        }
        schema = _schema(fields.take("response_format", dict, "an object", {"type": "text"}))
        if (schema := (tools and tools.forced_schema) or schema) is not None:
            self.options["structured_output_config"] = genai.StructuredOutputConfig(json_schema=json.dumps(schema))
        elif tools and tools.form.around and args.enable_tool_guided_generation:
            self.options["structured_output_config"] = _tool_call_grammar(tools, *tools.form.around)
        self.beams = fields.number("best_of", 1, args.best_of_limit, whole=True) or 1
        if (penalty := fields.number("length_penalty", -100, 100)) is not None:
            self.options["length_penalty"] = penalty
        if self.beams > 1:
            self.options |= {"num_beams": self.beams, "do_sample": False}
            # Beam search refuses penalties, so reset those that come from the model's defaults and not the request.
            neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
            self.options |= {name: value for name, value in neutral.items() if given[name] is None}
        self.options |= _speculation(fields, args)
        self.min_tokens = fields.number("min_tokens", 0, whole=True) or 0
        seed = fields.number("seed", -(1 << 63), 1 << 64, whole=True)
        self.seed = secrets.randbits(31) if seed is None else seed

    def config(self, max_tokens: int, choice: int) -> Any:
        """The `GenerationConfig` for one of the request's choices, each of which has a seed of its own."""
        config = genai.GenerationConfig()
        for name, value in self.options.items():
            setattr(config, name, value)
        config.max_new_tokens = max_tokens
        config.min_new_tokens = min(self.min_tokens, max_tokens)
        config.rng_seed = (self.seed + choice) % (1 << 31)
        return config


def _tool_call_grammar(tools: Tools, before: str, after: str) -> Any:
    """A grammar that leaves the text free until a call begins, and then holds it to one of the functions' schemas."""
    kind = genai.StructuredOutputConfig
    mark = tools.form.mark
    tags = [
        kind.Tag(mark + before.replace("NAME", json.dumps(name)), kind.JSONSchema(json.dumps(schema)), after)
        for name, schema in tools.schemas.items()
    ]
    return kind(structural_tags_config=kind.TriggeredTags([mark], tags))


def _looks_up(args: argparse.Namespace) -> bool:
    return str(args.plugin_config.get("prompt_lookup")).lower() == "true"


def speculates(args: argparse.Namespace) -> bool:
    return bool(args.draft_models_path) or _looks_up(args)


def _speculation(fields: Fields, args: argparse.Namespace) -> dict[str, Any]:
    """Reads the options for speculative decoding.

    Without a draft model or prompt lookup, these fields are left unread, and so are refused.
    """
    if not speculates(args):
        return {}
    looks_up = _looks_up(args)
    if not looks_up and (threshold := fields.number("assistant_confidence_threshold", 0, 1)):
        return {"assistant_confidence_threshold": threshold}
    options = {"num_assistant_tokens": fields.number("num_assistant_tokens", 1, 1024, whole=True) or 5}
    return options | ({"max_ngram_size": fields.number("max_ngram_size", 1, 1024, whole=True) or 3} if looks_up else {})


def _schema(response_format: dict[str, Any]) -> Any:
    """The JSON schema that a `response_format` asks for, or None for plain text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema"}:
            raise Refused("`response_format` has no schema", "put it in `json_schema.schema`")
    raise unsupported("that `response_format`")
