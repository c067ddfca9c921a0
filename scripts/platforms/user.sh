# For an engine whose tests run as an ordinary user, `nobody`. Call `make_home` in `start`.

NOBODY=(setpriv --reuid nobody --regid nogroup --clear-groups)

make_home() {
    install -d -o nobody -g nogroup "$W/home" "$W/tmp"
    share "HOME=$W/home" "TMPDIR=$W/tmp" USER=nobody LOGNAME=nobody "PYTEST_ADDOPTS=-o cache_dir=$W/home/pytest"
}

enter() {
    local python
    python=$("$PYTHON" -c 'import sys; print(sys.base_prefix)')
    unshare --mount bash -ec "$(declare -p NOBODY; declare -f show_to_nobody)"'
        show_to_nobody "$1" "$2"; cd "$PWD"; exec "${NOBODY[@]}" "${@:3}"' bash "$python" "$(realpath "$HERE/../..")" "$@"
}

# show_to_nobody FOLDER...: Python or the project may be in root's home. In this mount namespace, put an empty folder
# in the place of such a home, and only these in it.
show_to_nobody() {
    local folder closed fd
    local -A opened
    for folder; do
        "${NOBODY[@]}" test -x "$folder" || { exec {fd}<"$folder"; opened[$folder]=$fd; }
    done
    for folder in "${!opened[@]}"; do
        closed=$folder fd=${opened[$folder]}
        until "${NOBODY[@]}" test -x "$(dirname "$closed")"; do closed=$(dirname "$closed"); done
        [ ! -e "$folder" ] || mount -t tmpfs -o mode=755 none "$closed"
        mkdir -p "$folder"
        mount --no-canonicalize --bind "/proc/self/fd/$fd" "$folder"
        exec {fd}<&-
    done
}
