# Runs .ci/run, which is all that can be checked without a GPU, on a stock Ubuntu runner. That script
# installs Clang, QEMU and the Python packages itself. The steps here give it the rest: disk space,
# a CUDA toolkit, Valgrind and a conda client.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # the runner is new each time, so a cache would only fill its disk
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      # Each of the two environments with a PyTorch takes about 8 GB, and the toolkit several more.
      - name: Remove the runner's unused SDKs, to make room
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup \
            /opt/hostedtoolcache/CodeQL
          df -h .

      # nvcc compiles the GPU code, and needs no driver. The libraries are for the test that builds
      # a C++ program against libtorch, whose CMake package asks for them.
      - name: Install the CUDA toolkit and Valgrind
        run: |
          repository=https://developer.download.nvidia.com/compute/cuda/repos/ubuntu2404/x86_64
          curl -fsSL -o "$RUNNER_TEMP/keyring.deb" "$repository/cuda-keyring_1.1-1_all.deb"
          sudo dpkg -i "$RUNNER_TEMP/keyring.deb"
          sudo apt-get -qq update
          sudo apt-get -qq install --yes --no-install-recommends \
            cuda-compiler-13-0 cuda-libraries-dev-13-0 cuda-nvtx-13-0 valgrind
          sudo apt-get clean
          echo /usr/local/cuda-13.0/bin >>"$GITHUB_PATH"

      # tools/get-onnxruntime.sh takes ONNX Runtime's C library from conda-forge.
      - name: Put the runner's conda on the path
        run: echo "$CONDA/condabin" >>"$GITHUB_PATH"

      # With more random bits in addresses than this, the sanitizers' runtimes may fail to start.
      - name: Limit address randomisation
        run: sudo sysctl vm.mmap_rnd_bits=28

      - run: .ci/run
