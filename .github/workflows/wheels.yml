name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    container: rust:1.95-bookworm
    steps:
      - name: Install what scripts/package starts from
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends python3-venv
      - uses: actions/checkout@v5
      - name: Check that the tag names the packages' version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: scripts/package wheel
      - name: Save and load a tensor with the wheel
        run: |
          python3 -m venv /tmp/fresh
          /tmp/fresh/bin/pip install --quiet dist/*.whl
          /tmp/fresh/bin/python -I -c 'import numpy, weightlift; weightlift.save({"a": numpy.arange(1 << 20)}, "/tmp/model")'
          /tmp/fresh/bin/weightlift check /tmp/model
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: dist/*.whl
          if-no-files-found: error
