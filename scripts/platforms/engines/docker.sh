# The Docker engine of Debian's next release.

. "$HERE/docker.sh"

fetch() { from_debian forky docker.io containerd; }
start() { start_docker '{}'; }
