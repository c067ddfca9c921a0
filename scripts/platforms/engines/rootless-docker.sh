# Docker as an ordinary user, who may make no cgroups.

. "$HERE/docker.sh"
. "$HERE/user.sh"

fetch() {
    from_debian forky docker.io containerd rootlesskit
    from_debian bookworm uidmap
}

start() {
    echo '{}' >daemon.json
    start_rootless "rootlesskit --copy-up=/run $DOCKERD --host unix://$W/xdg/engine.sock"
}
