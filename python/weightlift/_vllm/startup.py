"""Follows a worker through its start: uses the compile cache at each step, and reports the phases to the manager."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.compilation import decorators
from vllm.config import CompilationMode
from vllm.logger import init_logger

from .._plugin.settings import Settings
from .._serve import reports
from . import compile_cache, compile_keys, warm_start
from .compile_cache import CompileCache

logger = init_logger("vllm.weightlift")

# A worker's methods in the order of a start, after `load_model`. Either may compile.
_PROFILE = "determine_available_memory"
_WARM_UP = "compile_or_warm_up_model"


def follow(worker: Any, config: Any, settings: Settings | None) -> None:
    """Wraps the first call of each of the worker's steps. With no `settings`, it only reports the phases."""
    start = _Start(worker, config, settings)
    for name, step in (("load_model", start.load), (_PROFILE, start.profile), (_WARM_UP, start.warm_up)):
        if hasattr(worker, name):
            setattr(worker, name, functools.partial(_first_call, worker, name, step))


def _first_call(worker: Any, name: str, step: Callable[[Callable[[], Any]], Any], *rest: Any, **options: Any) -> Any:
    delattr(worker, name)
    return step(functools.partial(getattr(worker, name), *rest, **options))


class _Start:
    def __init__(self, worker: Any, config: Any, settings: Settings | None) -> None:
        self._worker = worker
        self._config = config
        self._settings = settings
        self._cache: CompileCache | None = None
        self._compile_error: Exception | None = None

    def load(self, call: Callable[[], Any]) -> Any:
        reports.phase("weights")
        with self._or_leaving_it_to_vllm():
            if self._settings and compile_cache.applies_to(self._config, self._settings):
                self._cache = CompileCache(self._config, self._settings)
        result = call()
        reports.phase("warm_up" if self._config.compilation_config.mode == CompilationMode.NONE else "compile")
        if self._settings:
            warm_start.allow_loading_graphs()
        if self._cache:
            with self._or_leaving_it_to_vllm():
                self._cache.restore(_models(self._worker))
        return result

    @contextlib.contextmanager
    def _or_leaving_it_to_vllm(self) -> Iterator[None]:
        """A key reads much of vLLM's insides, and no change in those may fail a start."""
        try:
            yield
        except Exception as error:
            logger.warning("weightlift leaves the compile cache to vLLM: %r", error)
            compile_keys.abandon()
            self._cache = None

    def profile(self, call: Callable[[], Any]) -> Any:
        if self._cache and self._cache.is_hit:
            call = functools.partial(warm_start.profile, self._worker, call)
        return self._compiling(call)

    def warm_up(self, call: Callable[[], Any]) -> Any:
        reports.phase("warm_up")
        result = self._compiling(call)
        if self._cache:
            self._cache.store()
        reports.phase("done")
        return result

    def _compiling(self, call: Callable[[], Any]) -> Any:
        """Runs a step that may compile. If what an entry holds does not load or run, it compiles without that."""
        # The first is around each compile or load of a module, and the second around its first run.
        with self._watching("monitor_torch_compile", "compile"), self._watching("monitor_profiling_run", "warm_up"):
            try:
                return call()
            except Exception as error:
                is_memory = isinstance(error, MemoryError) or "out of memory" in str(error)
                if not (self._cache and self._cache.had_files) or error is not self._compile_error or is_memory:
                    raise
                self._cache.reject()
                # Other ranks may be waiting for this one in the middle of the step, so it is left to the next start.
                if not warm_start.is_only_worker(self._config):
                    raise
                logger.warning("weightlift has dropped a compile cache that failed: %s", str(error).partition("\n")[0])
            warm_start.forget_compiled_code(_models(self._worker))
            return call()

    @contextlib.contextmanager
    def _watching(self, name: str, phase: reports.Phase) -> Iterator[None]:
        """Notes what happens inside one of the contexts that vLLM puts around its compiled modules."""

        @contextlib.contextmanager
        def monitor(*arguments: Any, **options: Any) -> Iterator[None]:
            reports.phase(phase)
            try:
                with original(*arguments, **options):
                    yield
            except Exception as error:
                self._compile_error = error
                raise
            reports.phase("warm_up")

        original: Any = getattr(decorators, name, None)
        with warm_start.replaced(decorators, name, monitor):
            yield


def _models(worker: Any) -> list[torch.nn.Module]:
    """The served model, and its draft if that is one."""
    drafters = (getattr(worker.model_runner, name, None) for name in ("drafter", "speculator"))
    models = (worker.get_model(), *(getattr(drafter, "model", None) for drafter in drafters))
    return [model for model in models if isinstance(model, torch.nn.Module)]
