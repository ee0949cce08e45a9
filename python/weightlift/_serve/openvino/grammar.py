"""Finds the schemas that OpenVINO cannot compile, before they reach the pipeline.

GenAI compiles a request's grammar inside a step, where a failure ends every request in the batch. Python cannot call
that compiler by itself, so each grammar first guides one token from a model that has no weights.
"""

import re
import tempfile
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai as genai

from ..worker.fields import Refused
from ..worker.http import last_line


class GrammarChecker:
    """Tests grammars on a model that has the real one's tokenizer and no weights."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self._lock = threading.Lock()

    @cached_property
    def _pipeline(self) -> Any:
        # A tokenizer holds its grammars' compiler, which the real pipeline must have to itself.
        tokenizer = genai.Tokenizer(self._model)
        inputs = [ops.parameter([-1, -1], np.int64, name=name) for name in ("input_ids", "attention_mask")]
        inputs.append(ops.parameter([-1], np.int32, name="beam_idx"))
        vocabulary = ops.constant([max(tokenizer.get_vocab().values()) + 1], np.int64)
        logits = ops.broadcast(ops.constant(0, np.float32), ops.concat([ops.shape_of(inputs[0]), vocabulary], 0))
        logits.output(0).set_names({"logits"})
        with tempfile.TemporaryDirectory() as folder:
            openvino.save_model(openvino.Model([logits], inputs), f"{folder}/openvino_model.xml")
            return genai.LLMPipeline(folder, tokenizer, "CPU", ATTENTION_BACKEND="SDPA")

    def check(self, structure: Any) -> None:
        """Raises `Refused` if OpenVINO cannot compile this `StructuredOutputConfig`."""
        config = genai.GenerationConfig(max_new_tokens=1, structured_output_config=structure)
        with self._lock:
            pipeline = self._pipeline
            try:
                pipeline.generate(openvino.Tensor(np.zeros((1, 1), np.int64)), config)
            except RuntimeError as error:
                cause = re.sub(r"^.*?\.(cc|cpp|h):\d+: (Check failed: .* is false: )?", "", last_line(error))
                raise Refused(f"OpenVINO cannot follow that schema: {cause}", "correct or simplify it") from None
