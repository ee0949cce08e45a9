"""Runs an engine's own `load_weights` before any weight has been read, and then reads only what it took.

The engine gets placeholders: ordinary tensors with no memory behind them. `recorder` records what it copies from them
into its parameters. `replay` turns that record into the slices to read, and makes each copy when its slice arrives.
`reads` fetches the slices, together with the other ranks. Nothing here imports an engine.
"""
