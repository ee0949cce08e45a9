"""What the plugins for vLLM and SGLang have in common. Nothing here imports an engine."""
