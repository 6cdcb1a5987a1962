# Sourced with a name: sets `tools` to that folder of the cache, and defines `install` to put packages there.

tools=${ZARRDIRECT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/zarrdirect}/$1
mkdir -p "$tools"

# Tests call these scripts side by side.
exec 3>"$tools/.lock"
flock 3

# install FOLDER REQUIREMENT...
install() {
    local folder=$tools/$1
    shift
    [[ -f $folder/.installed && $(<"$folder/.installed") == "$*" ]] && return
    rm -rf "$folder"
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-deps --target "$folder" "$@" >&2
    echo "$*" >"$folder/.installed"
}
