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
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-24.04-arm, python: "3.15" }
          - { os: macos-latest, python: "3.12" }
          # Many of the other tests send POSIX signals or drive a POSIX terminal.
          - { os: windows-latest, python: "3.12", tests: "@scripts/platforms/windows_tests.txt" }
    steps:
      - run: git config --global core.autocrlf false  # some tests compare the bytes of files in the checkout
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Run the tests
        run: python scripts/test ${{ matrix.tests }}
        shell: bash
      - name: Check the style, the types and the imports
        if: matrix.os == 'ubuntu-latest'
        run: |
          .venv/bin/ruff check
          .venv/bin/ruff format --check
          .venv/bin/mypy
          .venv/bin/lint-imports

  platform:
    name: ${{ matrix.name }}, from Linux
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        name: [windows, vulkan, cuda, macos]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/check-platform ${{ matrix.name }}
