#!/bin/sh
# Installs conda-forge's ONNX Runtime, which unlike the wheel has the C header, into the given
# folder or build/onnxruntime. It needs no root. With no conda client, it says so and does nothing.
set -eu

folder=$(realpath -m "${1:-$(dirname "$0")/../build/onnxruntime}")
if [ -e "$folder/lib/libonnxruntime.so" ]; then exit 0; fi

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "ONNX Runtime's C library, which only an example and some tests need, was not fetched, as there is no micromamba, mamba or conda." >&2
  exit 0
fi
rm -rf "$folder.part"
"$conda" create --quiet --yes --prefix "$folder.part" --override-channels --channel conda-forge \
  'onnxruntime-cpp=1.24.*=*cpu' >&2
mv -T "$folder.part" "$folder"
