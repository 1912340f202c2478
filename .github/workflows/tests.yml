name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ubuntu:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends \
            apparmor-profiles bubblewrap fish git-lfs iproute2 python3-venv tmux zsh
          make compiled
      - name: Let bubblewrap make user namespaces, as fanfold advises
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=1
          sudo install -m 0644 /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/
          sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict
      - name: Test the sandbox under that profile
        run: |
          .venv/bin/pytest -q -m "not thorough" tests/isolation/sandbox
          make demo
      # The offline namespace and overlays are made without bubblewrap, so its profile does not cover them.
      - name: Test the rest
        run: |
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
          make test

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    env:
      TMPDIR: /private/tmp # The usual one is too long for the tests' sockets.
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install
        id: install
        run: |
          brew install fish gnu-sed tmux
          make compiled PYTHON=python3
      - name: Try each isolation and the demo
        run: |
          .venv/bin/fanfold doctor
          make demo
      # With CI empty, a test that needs a program of Linux's skips.
      - name: Test
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: CI='' .venv/bin/python -m pytest -p tests.macos -q -n 3 -m "not thorough"
      - name: Test Seatbelt and the case-insensitive disk thoroughly
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          CI='' .venv/bin/python -m pytest -p tests.macos -q -n 3 -m thorough \
            tests/isolation tests/trees tests/workspace/test_{folders,hidden,planted}.py
