"""Reads SGLang's --model-loader-extra-config."""

import json
from typing import Any

from .._errors import invalid
from . import FORMAT


def parse_extra_config(extra_config: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(extra_config) if extra_config and isinstance(extra_config, str) else extra_config or {}
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise invalid("--model-loader-extra-config is not a JSON object", 'write it as {"name": value}')
    return parsed


def own_options(extra_config: Any) -> Any:
    """The loader's options, of the extra config in the server's resolved arguments."""
    return parse_extra_config(extra_config).get(FORMAT, {})
