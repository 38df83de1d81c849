# The checks that need no CUDA toolkit. .ci/run has all the others; see docs/building.md.
name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      CC: gcc-12
      CXX: g++-12
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install the tools
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends clang-format-14 g++-12 libgmock-dev libgtest-dev pkg-config
          echo /usr/lib/llvm-14/bin >>"$GITHUB_PATH"
      - name: Build and test
        run: make test HARKEN_PROVIDERS=cpu
      # clang-tidy is left out, as it reads the GPU providers' host code, which needs CUDA's headers.
      - name: Lint
        run: make --assume-old=develop lint CLANG_TIDY=true
