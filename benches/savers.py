"""Ways to save tensors from memory to the simulated store. Each does its imports, and returns the function to time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from . import loaders, measure, store, uploads
from .measure import Figures

Tensors = dict[str, torch.Tensor]
Saver = Callable[[list[Tensors], str, Path], Callable[[], object]]
"""Takes the tensors of each of the model's files, the URL to save them under, and an empty folder."""


def merged(shards: list[Tensors]) -> Tensors:
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def weightlift(shards: list[Tensors], destination: str, scratch: Path) -> Callable[[], str]:
    import weightlift

    return partial(weightlift.save, merged(shards), destination)


def floor(shards: list[Tensors], destination: str, scratch: Path) -> Callable[[], object]:
    """Each file's bytes lie ready in one buffer."""
    flat = (torch.cat([tensor.flatten() for tensor in shard.values()]).view(torch.uint8) for shard in shards)
    return partial(uploads.bare_upload, {f"{n}.raw": data.numpy().data for n, data in enumerate(flat)}, destination)


def safetensors_and_boto3(shards: list[Tensors], destination: str, scratch: Path) -> Callable[[], object]:
    """Writes the files, without waiting for the disk, and then uploads them all at once."""
    import boto3
    from botocore.config import Config
    from safetensors.torch import save_file

    bucket, _, prefix = destination.removeprefix("s3://").partition("/")
    s3 = boto3.client("s3", config=Config(max_pool_connections=uploads.CONNECTIONS))

    def run() -> None:
        paths = [scratch / f"{number}.safetensors" for number in range(len(shards))]
        for shard, path in zip(shards, paths, strict=True):
            save_file(shard, path)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda path: s3.upload_file(str(path), bucket, f"{prefix}/{path.name}"), paths))

    return run


def tensorizer(shards: list[Tensors], destination: str, scratch: Path) -> Callable[[], object]:
    """It writes a temporary file, and uploads that as it closes."""
    import tempfile

    from tensorizer import TensorSerializer, stream_io

    tempfile.tempdir = str(scratch)
    keys = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]

    def run() -> None:
        url, endpoint = f"{destination}/model.tensors", os.environ["AWS_ENDPOINT_URL"]
        writer = TensorSerializer(stream_io.open_stream(url, "wb", *keys, s3_endpoint=endpoint, force_http=True))
        writer.write_state_dict(merged(shards))
        writer.close()

    return run


SAVERS: dict[str, Saver] = {
    "weightlift": weightlift,
    "floor": floor,
    "safetensors, then boto3": safetensors_and_boto3,
    "tensorizer": tensorizer,
}


def save(saver: Saver, folder: Path, scratch: Path) -> Figures:
    """Times a save of the model in `folder` into the bucket that `scratch` is, and checks what arrived."""
    from safetensors.torch import load_file

    shards = [{name: t.clone() for name, t in load_file(path).items()} for path in loaders.shards(folder)]
    (scratch / "disk").mkdir()
    run = saver(shards, f"s3://{scratch.name}/saved", scratch / "disk")
    measure.warm_up(int(1.3 * measure.size_of(folder)))
    with measure.metered() as figures:
        run()
    store.join(os.environ["AWS_ENDPOINT_URL"])
    saved = scratch / "saved"
    if saver is floor:
        if sum(path.stat().st_size for path in saved.iterdir()) != sum(t.nbytes for t in merged(shards).values()):
            raise ValueError("bytes are missing")
    elif saver is tensorizer:
        from tensorizer import TensorDeserializer

        measure.check(TensorDeserializer(saved / "model.tensors", device="cpu"), folder)
    else:
        measure.check(dict(loaders.read_safetensors(saved)), folder)
    return figures
