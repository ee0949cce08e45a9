"""The plugin behind `vllm serve SOURCE --load-format weightlift`."""

FORMAT = "weightlift"


def register() -> None:
    """Registers the load format, and patches vLLM to accept weightlift's sources.

    vLLM calls this in each of its processes, whatever the load format, and perhaps more than once.
    """
    from vllm.model_executor import model_loader

    from . import arguments, workers
    from .loader import WeightliftLoader

    if model_loader._LOAD_FORMAT_TO_MODEL_LOADER.get(FORMAT) is not WeightliftLoader:
        model_loader.register_model_loader(FORMAT)(WeightliftLoader)
        arguments.install()
    workers.install()
