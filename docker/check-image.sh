#!/usr/bin/env bash
# Builds docker/Dockerfile with buildah, and finishes a study in the image as its non-root user.
# Needs root, buildah, debootstrap and iproute2, but no Docker engine and no image registry: the base
# image is a minimal Debian with the Python of $PYTHON, whose libraries are mounted read-only.
set -euo pipefail
cd "$(dirname "$0")/.."

exit_with_error() {
    echo "error: $1" >&2
    exit 1
}
((EUID == 0)) || exit_with_error "$0 must run as root, for debootstrap and chroot"
for program in buildah debootstrap ip; do
    command -v "$program" >/dev/null || exit_with_error "$program is not installed"
done

python=${PYTHON:-.venv/bin/python}
python_version=$(<.python-version)
python_prefix=$("$python" -c 'import sys; print(sys.base_prefix)')
site_packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
[[ $python_prefix != /usr ]] ||
    exit_with_error "$python is based on the system's Python; set PYTHON to one with its own prefix"

work_directory=$(mktemp -d)
rootfs=$work_directory/rootfs
export BUILDAH_ISOLATION=chroot TMPDIR=$work_directory
buildah=(buildah --root "$work_directory/store" --runroot "$work_directory/run" --storage-driver overlay)
trap '"${buildah[@]}" rm --all >/dev/null; rm -rf --one-file-system "$work_directory"' EXIT

build_base_image() {
    local path container
    debootstrap --variant=minbase \
        --include=ca-certificates,netbase,libsqlite3-0,libssl3,libffi8,libreadline8,libncursesw6,libgdbm6,libexpat1 \
        bookworm "$rootfs" >/dev/null
    rm -f "$rootfs"/var/cache/apt/archives/*.deb
    cp -a "$python_prefix/." "$rootfs/usr/local/"
    chroot "$rootfs" ldconfig
    sed -i "1s|.*|#!/usr/local/bin/python$python_version|" "$rootfs"/usr/local/bin/pip*
    cp /etc/ssl/certs/ca-certificates.crt "$rootfs/etc/ssl/certs/"
    # pip finds the dependencies already installed, and builds only tuner.
    mkdir "$rootfs/dependencies"
    for path in "$site_packages"/*; do
        case ${path##*/} in
            tuner* | __editable__* | pip | pip-* | __pycache__) ;;
            *) ln -s "/venv/${path##*/}" "$rootfs/dependencies/" ;;
        esac
    done
    echo /dependencies >"$rootfs/usr/local/lib/python$python_version/site-packages/dependencies.pth"

    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$container" "$rootfs" /
    "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin \
        --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$container"
    "${buildah[@]}" commit --quiet --rm "$container" "docker.io/library/python:$python_version-slim-bookworm"
    "${buildah[@]}" tag "docker.io/library/python:$python_version"-{slim-,}bookworm
}

build_base_image
# buildah 1.28 would otherwise skip the stage that `FROM ${DEVICE}` names.
"${buildah[@]}" build --quiet --pull-never --skip-unused-stages=false \
    --volume "$site_packages:/venv:ro" --file docker/Dockerfile --tag tuner:cpu .
container=$("${buildah[@]}" from --pull-never tuner:cpu)

# The study runs in a network namespace that has only loopback.
unshare --net sh -c 'ip link set lo up && exec "$@"' sh \
    "${buildah[@]}" run --volume "$site_packages:/venv:ro" "$container" -- bash -es <<'END'
cat >study.yaml <<STUDY
name: tiny
data: {source: digits}
noise: {kind: symmetric, rate: 0.4}
model: mlp
training: {epochs: 2}
losses: [alpha]
search: {strategy: grid, confirm_seeds: 2, extra_seeds: 0}
resources: {cpus: 1}
STUDY
tuner run study.yaml </dev/null
python -c '
import os, tuner
state, user_id = tuner.status("tiny")["state"], os.getuid()
assert (state, user_id) == ("finished", 1000), f"state={state}, user_id={user_id}"
print(f"The study finished in the image as user {user_id}.")'
END
