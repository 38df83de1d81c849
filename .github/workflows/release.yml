# Builds a release and publishes it on PyPI. See docs/building.md.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Install nvcc where the build finds it
        run: |
          make .venv/build-tools
          .venv/bin/pip install 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*' 'nvidia-cuda-crt==13.0.*' \
            'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cccl==13.0.*'
      # Naming the providers makes a missing nvcc an error.
      - name: Build
        run: make wheel HARKEN_ARCHS=all HARKEN_WERROR=ON HARKEN_PROVIDERS=cpu,hopper,ampere,portable
      - name: Check the wheel's size and version, and run it
        run: |
          test "$(stat --format=%s dist/*.whl)" -le 40000000
          pip install dist/*.whl
          test "$(harken --version)" = "harken ${GITHUB_REF_NAME#v}"
          python examples/paged.py
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error

  # A job of its own, so that nothing which the build installs can ask for PyPI's token.
  publish:
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
