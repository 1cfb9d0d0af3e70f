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
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: ubuntu-24.04, python: "3.13" }
          # Apple silicon. The engine's tests run on Metal too if the runner exposes it.
          - { os: macos-15, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install R
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends r-cran-reticulate
      - name: Install the project
        run: |
          python -m pip install uv
          make .venv/installed-dev
          uv pip install --python .venv/bin/python --torch-backend cpu torch==2.13.0
      - name: Put a Chromium on PATH
        run: |
          mkdir -p "$RUNNER_TEMP/bin"
          chrome=$(command -v google-chrome || echo "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
          printf '#!/bin/sh\nexec "%s" "$@"\n' "$chrome" > "$RUNNER_TEMP/bin/chromium"
          chmod +x "$RUNNER_TEMP/bin/chromium"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - name: Describe the devices
        run: .venv/bin/workbench doctor
      - run: make lint
        if: ${{ !cancelled() }}
      - run: make test
        if: ${{ !cancelled() }}
