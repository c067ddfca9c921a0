# What the files in engines/ build on. `start` runs in $W, a new folder that all can read.
# $CGROUP is a name for the engine's cgroups. Those that the array CGROUPS names are removed at the end.

fail() { echo "$*" >&2; exit 1; }

# from_conda PACKAGE...: install conda-forge's packages in $TOOLS/cf, and put them on the PATH.
from_conda() {
    local package verb=create
    for package; do
        compgen -G "$TOOLS/cf/conda-meta/$package-[0-9]*.json" >/dev/null && continue
        command -v micromamba >/dev/null || fail "$ENGINE comes from conda-forge. Install micromamba first."
        [ ! -d "$TOOLS/cf/conda-meta" ] || verb=install
        micromamba $verb --quiet --yes --prefix "$TOOLS/cf" --channel conda-forge "$@"
    done
    PATH=$TOOLS/cf/bin:$PATH
}

# from_debian SUITE PACKAGE...: unpack Debian's packages in $TOOLS/SUITE, and put them on the PATH.
from_debian() {
    local suite=$1 root=$TOOLS/$1 mirror package options
    shift
    options=(-qq -o "Dir::Etc::SourceList=$root/apt/list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$root/apt/lists" -o "Dir::Cache=$root/apt" -o APT::Sandbox::User=root)
    for package; do
        [ ! -e "$root/apt/$package.unpacked" ] || continue
        if [ ! -e "$root/apt/updated" ]; then
            mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
            [ "$mirror" ] || fail "apt knows no Debian mirror. Run apt-get update first."
            mkdir -p "$root/apt/lists/partial"
            echo "deb $mirror $suite main" >"$root/apt/list"
            apt-get "${options[@]}" update
            touch "$root/apt/updated"
        fi
        (cd "$root/apt"; apt-get "${options[@]}" download "$package"; dpkg -x "$package"_*.deb "$root")
        touch "$root/apt/$package.unpacked"
    done
    PATH=$root/usr/sbin:$root/usr/bin:$PATH
}

# own SCRIPT: run a shell script in the background, with mounts, a network and processes of its own, and with
# the kernel's settings read-only. All that it starts ends with this script, however that ends.
own() {
    setsid setpriv --pdeathsig KILL unshare -mnupf --kill-child --mount-proc sh -ec "
        ip link set lo up; mount -t tmpfs none /run; mount --bind -o ro /proc/sys /proc/sys
        $1" </dev/null >>"$W/log" 2>&1 &
    DAEMON=$!
    share "ROUNDPEN_PLATFORM_PID=$DAEMON"
}

# await COMMAND...: repeat a command until it succeeds.
await() {
    local deadline=$((SECONDS + 240))
    until "$@" >"$W/awaited" 2>&1; do
        if [ $SECONDS -gt $deadline ] || ! kill -0 "${DAEMON:-$$}" 2>/dev/null; then
            tail -n 20 "$W/log" "$W/awaited" >&2
            fail "$ENGINE did not start."
        fi
        sleep 1
    done
}

# share NAME=VALUE...: set variables, both here and for the commands that run beside the engine.
share() { export "${@?}"; printf 'export %q\n' "$@" >>"$W/env"; }

# enter COMMAND...: run a command beside the engine. An engine may redefine this, to join its network for one.
enter() { "$@"; }

# machine_docker ARGUMENT...: this machine's own Docker, whatever the engine has put in the environment.
MACHINE_DOCKER=(env -u DOCKER_HOST ${DOCKER_HOST:+"DOCKER_HOST=$DOCKER_HOST"} "PATH=$PATH" docker)
machine_docker() { "${MACHINE_DOCKER[@]}" "$@"; }

# save_images: write $IMAGES to standard output, as `docker save` does.
save_images() {
    machine_docker image inspect $IMAGES >/dev/null || fail "Make the images first: make images ARGS=--no-registry"
    machine_docker save $IMAGES
}
