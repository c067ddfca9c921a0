# What the engines that speak Docker's API share. None has a bridge, so their containers reach nothing.

DOCKERD="dockerd --config-file $W/daemon.json --bridge none --iptables=false --ip6tables=false --ip-forward=false"

# start_docker SETTINGS: start a Docker engine as root, with SETTINGS as its daemon.json.
start_docker() {
    echo "$1" >daemon.json
    own "$DOCKERD --host unix://$W/engine.sock --data-root $W/data --cgroup-parent /$CGROUP"
    connect "$W/engine.sock"
}

# start_rootless COMMAND: start an engine as the user of user.sh. It has to listen at $W/xdg/engine.sock.
start_rootless() {
    make_home
    share "HYPOTHESIS_STORAGE_DIRECTORY=$W/home/hypothesis"
    mkdir xdg
    chown -R nobody home xdg
    echo nobody:200000:65536 >ids
    # Linux mounts no new /proc for a user while a part of it is covered. This user can change no setting there.
    own "umount /proc/sys; mount --bind ids /etc/subuid; mount --bind ids /etc/subgid
        XDG_RUNTIME_DIR=$W/xdg ${NOBODY[*]} $1"
    connect "$W/xdg/engine.sock"
}

connect() {
    share "DOCKER_HOST=unix://$1"
    await docker info
    save_images | docker load --quiet >/dev/null
}
