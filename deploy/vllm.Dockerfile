# vLLM with weightlift, for NVIDIA GPUs. From the repository's root:
#   docker build -f deploy/vllm.Dockerfile -t weightlift:vllm .
#   docker build -f deploy/vllm.Dockerfile -t weightlift:runpod --target runpod .
ARG VLLM_VERSION=0.32.0

# As in scripts/package, Zig links against an old C library, so that the wheel runs in any final image.
FROM rust:1.95-trixie AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /tools && /tools/bin/pip install --no-cache-dir maturin ziglang
ENV PATH=/tools/bin:$PATH
WORKDIR /source
COPY . .
RUN maturin build --locked --release --zig --compatibility manylinux2014 --out /wheels

FROM vllm/vllm-openai:v${VLLM_VERSION} AS base
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl \
    && python3 -m compileall -q -j0 "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" >/dev/null; \
    weightlift --version

# With MODEL_NAME, the model is baked in. A gated one needs `--secret id=HF_TOKEN`.
FROM base AS runpod
RUN python3 -m pip install --no-cache-dir "runpod>=1.7"
ARG MODEL_NAME="" MODEL_REVISION="" TOKENIZER_NAME="" TOKENIZER_REVISION="" QUANTIZATION="" BASE_PATH=/runpod-volume
ENV MODEL_NAME=$MODEL_NAME MODEL_REVISION=$MODEL_REVISION TOKENIZER_NAME=$TOKENIZER_NAME \
    TOKENIZER_REVISION=$TOKENIZER_REVISION QUANTIZATION=$QUANTIZATION BASE_PATH=$BASE_PATH
RUN --mount=type=secret,id=HF_TOKEN \
    if [ -n "$MODEL_NAME" ]; then HF_TOKEN=$(cat /run/secrets/HF_TOKEN 2>/dev/null) weightlift runpod bake; fi
ENTRYPOINT ["weightlift", "runpod"]

FROM base
RUN useradd --uid 10001 --create-home weightlift
USER 10001
EXPOSE 8000
ENTRYPOINT ["weightlift"]
CMD ["serve", "--config", "/etc/weightlift/weightlift.toml", "--host", "0.0.0.0"]
