#!/bin/sh
# Build Roundpen's images, or the named ones, unless they are up to date.
#
#   images/build.sh [--no-registry] [base] [minimal] [data]
#
# With --no-registry the builds need no network: the base comes from base.sh, and wheels are fetched on this
# machine. PYTHON names a Python that has Roundpen installed.
set -eu
here=$(dirname "$0")

fetch_wheels() {
    ROUNDPEN_WHEELS="${XDG_CACHE_HOME:-$HOME/.cache}/roundpen/wheels-$(cksum <"$here/data/requirements.txt" | cut -d' ' -f1)"
    export ROUNDPEN_WHEELS
    [ -d "$ROUNDPEN_WHEELS" ] && return
    version=$(docker run --rm --network none "$ROUNDPEN_BASE_IMAGE" python3 -V | cut -d' ' -f2)
    for glibc in _2_28 _2_27 _2_24 2014; do set -- "$@" --platform "manylinux${glibc}_$(uname -m)"; done
    ${PIP:-pip3} download --quiet --only-binary :all: --python-version "$version" "$@" \
        --requirement "$here/data/requirements.txt" --dest "$ROUNDPEN_WHEELS.part"
    mv "$ROUNDPEN_WHEELS.part" "$ROUNDPEN_WHEELS"
}

registry=yes
if [ "${1:-}" = --no-registry ]; then
    shift
    registry=
    export ROUNDPEN_BASE_IMAGE=roundpen-base:local
    docker info >/dev/null
    docker image inspect "$ROUNDPEN_BASE_IMAGE" >/dev/null 2>&1 || "$here/base.sh"
fi

[ $# -gt 0 ] || set -- minimal data
for name; do
    case $name in
    base) docker image inspect roundpen-base:local >/dev/null 2>&1 || "$here/base.sh"; continue ;;
    minimal) ;;
    data) [ "$registry" ] || fetch_wheels ;;
    *) echo "There is no image '$name'. Choose from base, minimal and data." >&2; exit 2 ;;
    esac
    "${PYTHON:-python3}" - "roundpen-$name" <<'PYTHON'
import asyncio, logging, sys
from roundpen import DockerCodeExecToolProvider, RoundpenError

logging.basicConfig(level=logging.INFO, format="%(message)s")
try:
    print(sys.argv[1], asyncio.run(DockerCodeExecToolProvider(sys.argv[1]).prepare()))
except RoundpenError as error:
    sys.exit(str(error))
PYTHON
done
