# The other scripts source this file. It sets $root and $venv, and defines the functions that install things.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
    # Vineyard has wheels up to 3.12, so those come first.
    for candidate in ${PYTHON:-python3.12 python3.11 python3 python3.13}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: clusterctl needs Python 3.11 or newer; install one, or name it in \$PYTHON" >&2
    return 1
}

make_venv() {
    local python
    if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
        python=$(find_python)
        echo "Making $venv" >&2
        "$python" -m venv --clear "$venv"
    fi
}

# Makes or refreshes .venv. `prepare_venv serving` installs what a cluster needs, and `prepare_venv dev` the tools too.
# Further arguments go to pip.
prepare_venv() {
    local checksum stamp package
    make_venv

    # The folder counts too: a virtual environment holds absolute paths, and breaks when it is moved.
    checksum=$({ echo "$root"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum)
    case $1 in
        serving) package=. stamp="$checksum serving" ;;
        dev) package='.[dev]' stamp=$checksum ;;
    esac
    case $(cat "$venv/installed" 2>/dev/null) in
        "$stamp" | "$checksum") return ;; # An installation with the tools serves too.
    esac
    echo "Installing into $venv; the first time takes some minutes" >&2
    (cd "$root" && "$venv/bin/python" -m pip install "${@:2}" --constraint constraints.txt --editable "$package") >&2
    echo "$stamp" >"$venv/installed"
}

# Makes or refreshes .venv-clients, in which the tests run other people's SDKs and frameworks.
prepare_clients() {
    local clients=$root/.venv-clients requirements=$root/tests/clients/requirements.txt stamp
    stamp=$({ echo "$root"; cat "$requirements"; } | cksum)
    [ "$(cat "$clients/installed" 2>/dev/null)" != "$stamp" ] || return 0
    echo "Installing the clients into $clients" >&2
    if "$venv/bin/python" -m venv --clear "$clients" >&2 &&
        "$clients/bin/python" -m pip install --quiet --no-compile --no-deps --requirement "$requirements" >&2; then
        echo "$stamp" >"$clients/installed"
    else
        rm -rf "$clients"
        return 1
    fi
}

# Makes or refreshes .venv-arm: qemu and an arm64 Python from Debian 12, with the wheels that the kernels' tests import.
# apt keeps its lists in a folder of their own, and the packages are only unpacked, so the system does not change.
prepare_arm() {
    local arm=$root/.venv-arm stamp
    local packages=(python3.11-minimal libpython3.11-minimal libpython3.11-stdlib libbz2-1.0 libc6 libexpat1 libffi8
        libgcc-s1 liblzma5 libssl3 libstdc++6 zlib1g)
    local wheels=(llvmlite msgspec numpy platformdirs psutil pytest safetensors xxhash)
    stamp=$({ echo "${packages[*]} ${wheels[*]}"; cat "$root/constraints.txt"; } | cksum)
    [ "$(cat "$arm/installed" 2>/dev/null)" != "$stamp" ] || return 0
    command -v apt-get >/dev/null || return 1
    echo "Unpacking qemu and an arm64 Python into $arm" >&2
    local apt=(apt-get -qq -o Dir::State::Lists="$arm/apt/lists" -o Dir::Cache="$arm/apt" -o APT::Architectures::=arm64
        -o APT::Sandbox::User="$(id -un)")
    rm -rf "$arm"
    if (
        mkdir -p "$arm/apt/lists/partial" && cd "$arm/apt" &&
            { "${apt[@]}" update || true; } && # One source that fails need not be the one with these packages.
            "${apt[@]}" download qemu-user-static "${packages[@]/%/:arm64}" &&
            tar --extract --file <(dpkg-deb --fsys-tarfile qemu-user-static_*.deb) --directory .. \
                --strip-components 3 ./usr/bin/qemu-aarch64-static &&
            rm -f qemu-user-static_*.deb &&
            find . -name '*.deb' -print0 | xargs -0 -I {} dpkg-deb --extract {} ../root &&
            "$venv/bin/python" -m pip install --quiet --no-compile --target ../site-packages --only-binary :all: \
                --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
                --constraint "$root/constraints.txt" "${wheels[@]}"
    ) >&2; then
        rm -rf "$arm/apt"
        echo "$stamp" >"$arm/installed"
    else
        rm -rf "$arm"
        return 1
    fi
}

has_tools() { command -v valkey-server >/dev/null && command -v grpcurl >/dev/null; }

# Installs valkey-server and grpcurl into .tools if they are missing, and fails if they still are.
prepare_tools() {
    if ! has_tools && command -v micromamba >/dev/null; then
        echo "Installing valkey-server and grpcurl into $root/.tools" >&2
        rm -rf "$root/.tools"
        micromamba create --yes --quiet --prefix "$root/.tools" --override-channels --channel conda-forge \
            valkey-server grpcurl >&2
    fi
    has_tools
}

# Puts promtool into .tools if it is missing, and fails if it still is. Call it after `prepare_tools`.
# conda-forge's Prometheus lacks it. The Debian package is only unpacked, since installing that would start a server.
prepare_promtool() {
    local folder
    if ! command -v promtool >/dev/null && command -v apt-get >/dev/null; then
        echo "Unpacking promtool into $root/.tools" >&2
        folder=$(mktemp -d)
        (
            cd "$folder" &&
                { apt-get download promtool || apt-get download prometheus; } >/dev/null 2>&1 &&
                dpkg-deb --extract ./*.deb . &&
                install -D usr/bin/promtool "$root/.tools/bin/promtool"
        )
        rm -rf "$folder"
    fi
    command -v promtool >/dev/null
}

export PATH=$PATH:$root/.tools/bin
