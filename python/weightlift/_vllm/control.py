"""The routes by which the model manager swaps the weights of a vLLM that it has started.

vLLM is given `ControlRoutes` as its `--middleware`. Its own routes for this would need its development mode, which also
lets a request call any method of a worker, and none of them changes the name that it serves.
"""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any

_logger = logging.getLogger("vllm.weightlift")


class _Refused(Exception):
    """The engine cannot take other weights. Nothing in it has been changed."""


class ControlRoutes:
    """An ASGI middleware that answers the manager's two routes, and passes every other request on."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        route = _ROUTES.get(scope["path"]) if scope.get("method") == "POST" else None
        if route is None:
            return await self._app(scope, receive, send)
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        try:
            await route(scope["app"].state, json.loads(await Request(scope, receive).body()))
            reply = JSONResponse({})
        except _Refused as refusal:
            reply = JSONResponse({"error": {"message": str(refusal)}}, 409)
        except Exception as error:
            _logger.exception("%s failed", scope["path"])
            reply = JSONResponse({"error": {"message": str(error) or type(error).__name__}}, 500)
        await reply(scope, receive, send)


def _obstacle_in_settings(state: Any) -> str | None:
    """Finds a setting with which something of the old model would outlast a swap."""
    from vllm import envs

    config = state.vllm_config
    model, parallel, draft = config.model_config, config.parallel_config, config.speculative_config
    offload = config.offload_config
    obstacles = {
        # Such a model may read more layers from its folder, or make its head out of other weights.
        "the model does not generate text": model.runner_type != "generate",
        "the model comes with code": model.trust_remote_code and hasattr(model.hf_config, "auto_map"),
        "it has a draft model": draft and draft.method != "ngram",
        # The manager loads its own adapters again, and knows nothing of these.
        "it has adapters in its arguments": state.args.lora_modules
        or getattr(config.lora_config, "default_mm_loras", None),
        "it keeps a cache outside the engine": config.kv_transfer_config or config.ec_transfer_config,
        "it offloads weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "it has several replicas or API servers": max(parallel.data_parallel_size, state.args.api_server_count or 1)
        > 1,
        "it may span machines": parallel.nnodes > 1 or parallel.distributed_executor_backend not in ("mp", "uni"),
        "it stores responses": envs.VLLM_ENABLE_RESPONSES_API_STORE,
        "it keeps its metrics in files": "PROMETHEUS_MULTIPROC_DIR" in os.environ,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


async def _check(state: Any, _body: Any) -> None:
    """Raises `_Refused` unless the engine can take other weights."""
    if obstacle := _obstacle_in_settings(state):
        raise _Refused(obstacle)
    for obstacle in filter(None, await state.engine_client.collective_rpc("weightlift_swap_obstacle")):
        raise _Refused(obstacle)


async def _swap(state: Any, body: dict[str, Any]) -> None:
    """Makes an engine that has passed `_check` serve other weights under another name.

    After an error it stays paused, and must be ended.
    """
    engine = state.engine_client
    # The manager has waited for its requests, so any that are left here have lost their clients.
    await engine.pause_generation(mode="abort", clear_cache=False)
    for adapter in await engine.list_loras() if state.vllm_config.lora_config else ():
        await engine.remove_lora(adapter)
    state.openai_serving_models.lora_requests.clear()

    loading = engine.collective_rpc("weightlift_swap", args=(body["loader_config"], body["handover"]))
    # This process has nothing else to do while the workers load.
    await asyncio.gather(loading, _rename(state, body["name"]))
    resets = (
        engine.reset_prefix_cache(reset_running_requests=True),
        engine.reset_mm_cache(),
        engine.reset_encoder_cache(),
    )
    if not (await asyncio.gather(*resets))[0]:
        raise RuntimeError("the prefix cache could not be cleared")
    await engine.resume_generation()


async def _rename(state: Any, name: str) -> None:
    """Changes the name in replies, errors and metrics. The metrics begin at zero, as a new engine's would."""
    from vllm.parser.metrics import init_parser_metrics
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    # Every route shares this one object.
    (served,) = state.openai_serving_models.base_model_paths
    served.name = name
    state.args.served_model_name = [name]
    state.vllm_config.model_config.served_model_name = name
    loggers = getattr(state.engine_client.logger_manager, "stat_loggers", [])
    for index, old in enumerate(loggers):
        if isinstance(old, PrometheusStatLogger):
            loggers[index] = type(old)(vllm_config=state.vllm_config, engine_indexes=old.engine_indexes)
            loggers[index].log_engine_initialized()
    if state.args.tool_call_parser:
        init_parser_metrics(model_name=name)


_ROUTES = {"/weightlift/check_swap": _check, "/weightlift/swap": _swap}
