"""What fine-tunes of one model, and its starts on different machines, have in common."""

from collections.abc import Container, Sequence
from typing import Any

TEXT_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache")
"""Settings that fine-tunes often change, and that few models compute with."""

# What tools leave in a config to say who saved it, and from where.
_PROVENANCE = (
    *("_name_or_path", "name_or_path", "_commit_hash"),
    *("transformers_version", "unsloth_version", "unsloth_fixed"),
)


def portable_config(config: Any) -> Any:
    """A model's config, as JSON holds it, without the provenance and the `TEXT_SETTINGS` at any depth."""
    if not isinstance(config, dict):
        return config
    ignored = (*_PROVENANCE, *TEXT_SETTINGS)
    return {str(name): portable_config(value) for name, value in config.items() if name not in ignored}


def portable_flags(args: Sequence[str], local: Container[str]) -> list[list[str]]:
    """An engine's flags less the `local` ones, which cannot change what it compiles. They are sorted, with values."""
    flags: list[list[str]] = []
    for word in args:
        if word.startswith("-") and not word[1:2].isdigit():
            name, *value = word.split("=", 1)
            flags.append([name.replace("_", "-"), *value])
        elif flags:
            flags[-1].append(word)
    return sorted(flag for flag in flags if flag[0].partition(".")[0] not in local)
