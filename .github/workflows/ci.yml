name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # Ubuntu has Chromium only as a snap.
    container: rust:1.95-bookworm
    steps:
      - name: Install what .ci/run starts from
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends python3-venv python3-dev procps
          rustup component add clippy rustfmt
      - uses: actions/checkout@v5
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: Swatinem/rust-cache@v2
      - run: .ci/run

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - run: docker build -f deploy/cpu.Dockerfile -t weightlift:cpu .
      - name: Serve a model from the image
        run: |
          docker run --detach --name served --publish 127.0.0.1:8000:8000 --env HF_HUB_DISABLE_TELEMETRY=1 \
            weightlift:cpu serve hf://HuggingFaceTB/SmolLM2-135M-Instruct --name chat --host 0.0.0.0
          curl --fail --silent --show-error --retry 30 --retry-delay 1 --retry-all-errors http://127.0.0.1:8000/health
          curl --fail-with-body --silent --show-error --max-time 600 http://127.0.0.1:8000/v1/chat/completions \
            --json '{"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}' | tee reply
          jq --exit-status '.choices[0].message.content | length > 0' reply
      - if: failure()
        run: docker logs served
