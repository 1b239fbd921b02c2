#!/bin/sh
# Usage: apt-install.sh REASON PACKAGE...
set -eu
echo "$1"
shift
if ! command -v apt-get >/dev/null; then
    echo "This system has no apt-get. Install its equivalent of: $*" >&2
    exit 1
fi
[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
$as_root apt-get update -qq
$as_root apt-get install -y -qq "$@"
