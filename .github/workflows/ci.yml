name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

env:
  # The CPU builds. Those on PyPI bring gigabytes of CUDA.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.3.1 numpy<2", targets: test-oldest }
          - { python: "3.11", torch: "torch==2.13.0", targets: lint test test-slow test-oldest }
          - { python: "3.12", torch: "torch==2.8.0", targets: test test-slow }
          - { python: "3.13", torch: "torch", targets: test test-slow }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.targets }} TORCH="${{ matrix.torch }}"
        env:
          CMAKE_ARGS: -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
