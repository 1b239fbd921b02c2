#!/bin/sh
# Run a command with spirv-val and the Khronos validation layer, from conda-forge.
# Usage: checked.sh [--new-lavapipe] COMMAND...
# That lavapipe has cooperative matrices, which Debian 12's lacks.
set -eu
tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
if [ ! -e "$tools/ready" ]; then
    micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
        mesa-lavapipe spirv-tools vulkan-validation-layers
    # The manifest names its library without a folder.
    sed -i "s|\"libVkLayer|\"$tools/lib/libVkLayer|" "$tools"/share/vulkan/explicit_layer.d/*.json
    touch "$tools/ready"
fi
if [ "$1" = --new-lavapipe ]; then
    shift
    VK_DRIVER_FILES=$(echo "$tools"/share/vulkan/icd.d/lvp_icd.*.json)
    export VK_DRIVER_FILES
fi
export PATH="$PATH:$tools/bin" VK_ADD_LAYER_PATH="$tools/share/vulkan/explicit_layer.d"
# The layer needs a newer C++ library than the one that Python's wheels would load first.
export LD_PRELOAD="$tools/lib/libstdc++.so.6"
exec "$@"
