# Apptainer as an ordinary user, with the minimal image both as a folder and as a SIF file. There is no daemon.

. "$HERE/user.sh"

fetch() { from_conda apptainer; }

start() {
    IMAGES=roundpen-minimal:latest save_images >image.tar
    chmod a+r image.tar
    make_home
    share "PATH=$TOOLS/cf/bin:$PATH"
    "${NOBODY[@]}" apptainer --silent build --disable-cache --sandbox home/image docker-archive:image.tar
    "${NOBODY[@]}" apptainer --silent build --mksquashfs-args "-comp lz4" home/image.sif home/image
}
