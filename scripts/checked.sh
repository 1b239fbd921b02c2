#!/bin/sh
# Run a command with spirv-val, the Khronos validation layer and Vulkan's headers, from conda-forge.
# Usage: checked.sh [--new-lavapipe | --swiftshader] COMMAND...
# That lavapipe has cooperative matrices, which Debian 12's lacks. SwiftShader is a second compiler,
# with subgroups of 4 and no fp16.
set -eu
scripts=$(cd "$(dirname "$0")" && pwd)
tools=$(dirname "$scripts")/.tools
if [ ! -e "$tools/ready" ]; then
    micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
        mesa-lavapipe spirv-tools vulkan-validation-layers
    # The manifest names its library without a folder.
    sed -i "s|\"libVkLayer|\"$tools/lib/libVkLayer|" "$tools"/share/vulkan/explicit_layer.d/*.json
    touch "$tools/ready"
fi
export VULKITE_TEST_HEADERS="$tools/headers/include"
if [ ! -e "$VULKITE_TEST_HEADERS/vulkan/vulkan_core.h" ]; then
    micromamba create --quiet --yes --prefix "$tools/headers" --channel conda-forge libvulkan-headers
fi
case $1 in
--new-lavapipe)
    shift
    VK_DRIVER_FILES=$(echo "$tools"/share/vulkan/icd.d/lvp_icd.*.json)
    export VK_DRIVER_FILES
    ;;
--swiftshader)
    shift
    export VK_DRIVER_FILES=/usr/lib/chromium/vk_swiftshader_icd.json
    [ -e "$VK_DRIVER_FILES" ] ||
        "$scripts/apt-install.sh" "SwiftShader is being installed." chromium-common
    ;;
esac
# Ahead of the system's spirv-val, which may be too old for cooperative matrices.
export PATH="$tools/bin:$PATH" VK_ADD_LAYER_PATH="$tools/share/vulkan/explicit_layer.d"
# The layer needs a newer C++ library than the one that Python's wheels would load first.
export LD_PRELOAD="$tools/lib/libstdc++.so.6"
exec "$@"
