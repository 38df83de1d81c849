#!/bin/bash
# Installs a build, moves the installed tree, and builds and runs the examples against it from outside the checkout.
# Arguments: cmake, the build folder, the examples' folder, and 1 if the build has CUDA.
set -euxo pipefail
cmake=$1 build=$2 examples=$3 has_cuda=$4
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

"$cmake" --install "$build" --component library --prefix "$folder/first"
mv first prefix
cp -r "$examples" source
"$cmake" -S source -B built -DCMAKE_PREFIX_PATH="$folder/prefix" -DCMAKE_COMPILE_WARNING_AS_ERROR=ON
"$cmake" --build built
[[ $(built/packed) == "2 3 10 15 30" ]]
if ((has_cuda)); then
  test -x built/serve
  if nvidia-smi -L; then built/serve; fi
fi

export PKG_CONFIG_PATH=$(dirname "$(find "$folder/prefix" -name harken.pc)")
cc source/packed.c $(pkg-config --cflags --libs harken) -o packed
[[ $(LD_LIBRARY_PATH=$(pkg-config --variable=libdir harken) ./packed) == "2 3 10 15 30" ]]
