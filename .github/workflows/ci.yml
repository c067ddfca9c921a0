name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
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
      - run: make check docs
      - run: sudo images/build.sh --no-registry base
      - run: make images ARGS=--no-registry
      - run: make demo test
        env:
          ROUNDPEN_REQUIRE_DOCKER: "1"
