name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    name: ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { torch: "torch==2.6.*", python: "3.10" } # The oldest that is supported.
          - { torch: "torch", python: "3.13" } # The newest.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo '${{ matrix.torch }}' > "$RUNNER_TEMP/constraints.txt"
      - run: .ci/run
        env:
          PIP_CONSTRAINT: ${{ runner.temp }}/constraints.txt
