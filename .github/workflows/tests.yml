name: tests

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
  linux:
    name: Linux, all tests
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y libomp5-16
      - run: scripts/test -e lint,docs,test,old-transformers,macos-mode
        env:
          # torch's usual wheel brings CUDA's libraries, which would fill the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  engine:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
        os: [ubuntu-latest, macos-latest, windows-latest]
        include:
          - { os: ubuntu-latest, tests: tests/core.txt }
          - { os: macos-latest, tests: tests/macos.txt }
          - { os: windows-latest, tests: tests/windows.txt }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --upgrade pip
      - run: python -m pip install --group core ".[pathos,image]"
      - run: parmap doctor
      - run: python -m pytest -q -rsfE -n 2 --dist loadfile "@${{ matrix.tests }}"
