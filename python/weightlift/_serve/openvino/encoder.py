"""Runs a model that reads a text in one pass, with OpenVINO's own runtime.

OpenVINO GenAI's pipelines cannot take the models that OVMS exports for reranking, whose tokenizers add no special
tokens, nor those of its earlier graphs, which have two outputs.
"""

import argparse
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino

from . import files


class Encoder:
    """Takes one text at a time, so none is padded, and no result depends on the others in its request."""

    def __init__(self, args: argparse.Namespace) -> None:
        core = openvino.Core()
        with files.model_folder(args) as folder:
            graph = next(path for name in files.GRAPHS if (path := folder / name).exists())
            model = core.read_model(graph, folder / files.WEIGHTS)
            self._compiled = core.compile_model(model, args.device, files.properties(args))
        self.config = _embedded_config(model) | files.read_json(args.model / "config.json")
        self.input_names = {port.get_any_name() for port in self._compiled.inputs}
        self._request = self._compiled.create_infer_request()
        self._lock = threading.Lock()

    def run(self, ids: Sequence[int], type_ids: Sequence[int] | None = None) -> list[Any]:
        """Returns the model's outputs, each without the dimension of the batch."""
        row = np.array([ids], np.int64)
        known = {
            "input_ids": row,
            "attention_mask": np.ones_like(row),
            "token_type_ids": np.zeros_like(row) if type_ids is None else np.array([type_ids], np.int64),
            "position_ids": np.arange(len(ids), dtype=np.int64)[None],
        }
        with self._lock:
            outputs = self._request.infer({name: known[name] for name in self.input_names})
        return [output[0] for output in outputs.values()]


def _embedded_config(model: Any) -> dict[str, int]:
    """The numbers of the config, which OVMS's earlier export script put in the model's graph."""
    names = ("max_position_embeddings", "max_trained_positions", "bos_token_id", "eos_token_id", "sep_token_id")
    paths = ([section, name] for section in ("config", "model_info") for name in (*names, "pad_token_id"))
    texts = {path[1]: model.get_rt_info(path).astype(str) for path in paths if model.has_rt_info(path)}
    return {name: int(text) for name, text in texts.items() if text.isdecimal()}
