# Sourced by the other scripts. Writes to stderr only: stdout may be an MCP host's pipe.
root=$(CDPATH= cd -- "$(dirname "$0")/.." && pwd)
venv=${COLIBRI_VENV:-$root/.venv}

find_python() {
    for candidate in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "Colibri needs Python 3.11 or later; install it, or name it in PYTHON." >&2
    exit 2
}

# ensure_environment EXTRAS: installs the checkout, again whenever pyproject.toml has changed.
ensure_environment() {
    stamp=$venv/installed$1
    expected_stamp="$root $(cksum <"$root/pyproject.toml")"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$expected_stamp" ]; then
        python=$(find_python)
        "$python" "$root/scripts/make_environment.py" "$venv" "$root$1" "$stamp" "$expected_stamp" \
            </dev/null >&2
    fi
    venv_bin=$venv/bin
    [ -d "$venv_bin" ] || venv_bin=$venv/Scripts
}
