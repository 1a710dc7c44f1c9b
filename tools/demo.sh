#!/usr/bin/env bash
# `make demo`: the C examples first, which need no large download, and then those for PyTorch.
# All that it installs goes into an environment of its own, in the build folder.
set -euo pipefail

folder=$(realpath -m "$BUILD/demo")
build=$folder/cpu
read -ra cmake_flags <<<"$CMAKE_FLAGS"

step() { printf '\n[%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"; }

# Installs what is missing. pip shows each download's size and progress.
install() { [ -n "${OFFLINE:-}" ] || python -m pip install "$@"; }

run_c_examples() {
  for source in examples/*.c; do
    name=$(basename "$source" .c)
    echo "== $name"
    "$build/examples/example_$name"
  done
}

step "Making an environment in $folder, with CMake and Ninja (35 MB, if they are missing)"
# It sees the packages and programs of the given Python too, and so a PyTorch that is there already.
ask() { "$PYTHON" -c "import sys, sysconfig; $1"; }
venv=$folder/$(ask 'print(sys.implementation.cache_tag)')
outer=$(ask 'print(*(f"import site; site.addsitedir({p!r})" for p in sys.path if p.endswith("-packages")), sep="\n")')
[ -e "$venv/bin/pip" ] || "$PYTHON" -m venv "$venv"
PATH="$venv/bin:$(ask 'print(sysconfig.get_path("scripts"))'):$PATH"
echo "$outer" >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/outer.pth"
install -r requirements/cmake.txt

step "Building the library and the C examples for the CPU (about a minute on two cores)"
cmake -S . -B "$build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DPython_EXECUTABLE="$venv/bin/python" "${cmake_flags[@]}" -DEXT_CUDA=OFF -DEXT_PYTHON=OFF
cmake --build "$build"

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
  build=$folder/gpu
else
  step "Building the Python package, with no GPU kernels, as there is no GPU"
  cmake_flags+=(-DEXT_CUDA=OFF)
fi
python -m pip install --verbose --no-build-isolation --no-deps --ignore-installed . \
  -Cbuild-dir="$build" -Ccmake.define.EXT_EXAMPLES=ON \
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
