# These jobs have not yet been seen to pass on GitHub. What has run is .ci/run and `make platforms`, on Debian.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The whole suite, as the runner's ordinary user. Only setting up the machine uses sudo.
  test:
    name: Python ${{ matrix.python }}, current Docker, ordinary user
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.x"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The guest's tests also run on 3.8.
          python-version: |
            3.8
            ${{ matrix.python }}
      - name: Let bubblewrap make user namespaces
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo apt-get update -qq && sudo apt-get install -qqy busybox-static debootstrap debian-archive-keyring
      - name: Install the current release of Docker
        run: |
          sudo curl -fsSL https://download.docker.com/linux/ubuntu/gpg -o /etc/apt/keyrings/docker.asc
          echo "deb [signed-by=/etc/apt/keyrings/docker.asc] https://download.docker.com/linux/ubuntu noble stable" |
            sudo tee /etc/apt/sources.list.d/docker.list
          sudo apt-get update -qq && sudo apt-get install -qqy docker-ce docker-ce-cli containerd.io
          docker version
      - run: make check docs
      - run: sudo images/build.sh --no-registry base
      - run: make images ARGS=--no-registry
      - run: test "$(id -u)" != 0 && make demo test
        env:
          ROUNDPEN_REQUIRE_DOCKER: "1"

  # The tests that need neither Docker nor the local sandbox. Remove continue-on-error once they have passed.
  host:
    name: Host tests on ${{ matrix.os }} (not yet seen to pass)
    runs-on: ${{ matrix.os }}
    timeout-minutes: 15
    continue-on-error: true
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --constraint constraints.txt --editable ".[e2b]" pytest pytest-timeout
      - run: python -m pytest tests/host
