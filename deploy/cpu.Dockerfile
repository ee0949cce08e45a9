# transformers and OpenVINO GenAI with weightlift, for machines with no GPU. From the repository's root:
#   docker build -f deploy/cpu.Dockerfile -t weightlift:cpu .

# As in scripts/package, Zig links against an old C library, so that the wheel runs in any final image.
FROM rust:1.95-trixie AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /tools && /tools/bin/pip install --no-cache-dir maturin ziglang
ENV PATH=/tools/bin:$PATH
WORKDIR /source
COPY . .
RUN maturin build --locked --release --zig --compatibility manylinux2014 --out /wheels

FROM python:3.12-slim
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --torch-backend cpu \
        /wheels/*.whl torch "transformers[serving]==5.27.*" requests openvino-genai \
    && useradd --uid 10001 --create-home weightlift
USER 10001
EXPOSE 8000
ENTRYPOINT ["weightlift"]
CMD ["serve", "--config", "/etc/weightlift/weightlift.toml", "--host", "0.0.0.0"]
