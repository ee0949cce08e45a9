"""Keeps what an engine has compiled in a folder, and moves that between machines. Nothing here imports an engine."""
