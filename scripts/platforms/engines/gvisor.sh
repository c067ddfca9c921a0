# Docker with gVisor as the runtime "runsc". It is trixie's, since forky's crashes as it starts.

. "$HERE/docker.sh"

fetch() {
    from_debian forky docker.io containerd
    from_debian trixie runsc
}

start() { start_docker '{"runtimes": {"runsc": {"path": "runsc", "runtimeArgs": ["--network=none"]}}}'; }
