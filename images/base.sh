#!/bin/sh
# Make roundpen-base:local, a Debian with Python, on a machine that reaches no container registry. Needs root.
set -eu

root=$(mktemp -d)
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

command -v debootstrap >/dev/null || { apt-get update -qq && apt-get install -qqy debootstrap; }
mkdir -p "$root/etc/dpkg/dpkg.cfg.d"
cat >"$root/etc/dpkg/dpkg.cfg.d/slim" <<DPKG
force-unsafe-io
path-exclude=/usr/share/doc/*
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
DPKG
debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates,procps,fonts-wqy-microhei \
    "${DEBIAN_SUITE:-bookworm}" "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null

(cd "$root" && rm -rf var/cache/apt/archives/*.deb var/lib/apt/lists/*_* usr/share/doc/* usr/share/info/* \
    usr/share/locale/* usr/share/man/*)
tar -C "$root" -c . | docker import \
    --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8' \
    --change 'CMD ["bash"]' - roundpen-base:local
