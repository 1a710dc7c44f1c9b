#!/usr/bin/env bash
# `make demo`: the C examples first, which need no large download, and then those for PyTorch.
# All that it installs goes into an environment of its own, in the build folder.
set -euo pipefail

folder=$(realpath -m "$BUILD/demo")
read -ra cmake_flags <<<"$CMAKE_FLAGS"

step() { printf '\n[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Installs what is missing. pip shows each download's size and progress.
install() { [ -n "${OFFLINE:-}" ] || python -m pip install "$@"; }

run_c_examples() {
  for source in examples/*.c; do
    name=$(basename "$source" .c)
    echo "== $name"
    "$folder/cmake/examples/example_$name"
  done
}

step "Making an environment in $folder, with CMake and Ninja (30 MB, if they are missing)"
# It sees the packages of the given Python too, and so a PyTorch that is there already.
packages=$("$PYTHON" -c 'import sys; print(*(p for p in sys.path if p.endswith("-packages")), sep="\n")')
[ -e "$folder/venv/bin/pip" ] || "$PYTHON" -m venv "$folder/venv"
export PATH="$folder/venv/bin:$PATH"
echo "$packages" >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/outer.pth"
install -r requirements/cmake.txt

step "Building the library and the C examples for the CPU (about a minute on two cores)"
cmake -S . -B "$folder/cmake" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE="$folder/venv/bin/python" "${cmake_flags[@]}" -DEXT_CUDA=OFF -DEXT_PYTHON=OFF
cmake --build "$folder/cmake"

step "Running the C examples"
run_c_examples

if python -c 'import importlib.metadata as m; print("Found PyTorch", m.version("torch"))' 2>/dev/null; then
  step "Installing what else the Python examples need (20 MB at most, unless that PyTorch is before 2.10)"
else
  step "Downloading PyTorch (about 3 GB, with its CUDA libraries). Press Ctrl-C to stop here."
  echo "To use a PyTorch that you have, run make demo PYTHON=/path/to/its/python"
fi
install 'torch>=2.10' numpy 'scikit-build-core>=0.11'

if [ -n "$HAS_GPU" ]; then
  step "Building the Python package, with GPU kernels if there is an nvcc (3 minutes on two cores)"
  cuda=-UEXT_CUDA
else
  step "Building the Python package, with no GPU kernels, as there is no GPU"
  cuda=-DEXT_CUDA=OFF
fi
python -m pip install --verbose --no-build-isolation --no-deps --ignore-installed . \
  -Cbuild-dir="$folder/cmake" -Ccmake.define.EXT_EXAMPLES=ON -Ccmake.args="$cuda" \
  "${cmake_flags[@]/#/-Ccmake.args=}" 2>&1 | tee "$folder/log" | { grep --line-buffered '\[[0-9]*/[0-9]*\]' || true; } ||
  { cat "$folder/log"; exit 1; }

if [ -n "$HAS_GPU" ]; then
  step "Running the C examples again, which now use the GPU"
  run_c_examples
fi

step "Running the PyTorch examples"
python examples/torch_exchange.py
python examples/click_through.py --no-compile

step "Building and running the example ops (a few seconds each)"
for script in examples/ops/*.py; do
  [[ $script != *_check.py ]] || continue
  echo "== $script"
  EXT_TENSOR_CACHE="$BUILD/ops" python "$script"
done
step "Done"
