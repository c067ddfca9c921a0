# Podman as an ordinary user, who may make no cgroups. It uses runc, since crun refuses cgroups of mixed versions.

. "$HERE/docker.sh"
. "$HERE/user.sh"

fetch() {
    from_conda podman runc
    from_debian bookworm uidmap
}

start() {
    mkdir -p home/.config/containers
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >home/.config/containers/policy.json
    start_rootless "podman --runtime runc --network-config-dir $W/home/net system service --time 0 unix://$W/xdg/engine.sock"
}
