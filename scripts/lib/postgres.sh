# shellcheck shell=bash
# A private PostgreSQL server in a temporary folder, on a free loopback port.

# Prints the folder with the server's programs, or fails.
postgres_bin() {
    local initdb
    initdb=$(command -v initdb || find /usr/lib/postgresql/*/bin /usr/pgsql-*/bin \
        /opt/homebrew/opt/postgresql*/bin -name initdb 2>/dev/null | sort -V | tail -n 1)
    [ -n "$initdb" ] && dirname "$(readlink -f "$initdb")"
}

# PostgreSQL refuses to run as root.
as_server_user() {
    if [ "$(id -u)" = 0 ]; then
        (cd / && setpriv --reuid=nobody --regid="$(id -g nobody)" --clear-groups "$@")
    else
        "$@"
    fi
}

# Sets POSTGRES_URL. Arguments are further options for the server. Pair it with stop_postgres.
start_postgres() {
    local bin password port
    bin=$(postgres_bin)
    POSTGRES_DIR=$(mktemp -d /tmp/pritok-postgres.XXXXXX)
    password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
    echo "$password" >"$POSTGRES_DIR/password"
    if [ "$(id -u)" = 0 ]; then chown -R nobody "$POSTGRES_DIR"; fi
    as_server_user env LC_ALL=C "$bin/initdb" -D "$POSTGRES_DIR/data" -U postgres -E UTF8 --no-locale --no-sync \
        --auth=password --pwfile="$POSTGRES_DIR/password" >/dev/null
    for _ in 1 2 3 4 5; do
        port=$((20000 + RANDOM % 10000))
        if as_server_user env LC_ALL=C "$bin/pg_ctl" -D "$POSTGRES_DIR/data" -l "$POSTGRES_DIR/log" -w start \
            -o "-h 127.0.0.1 -p $port -k $POSTGRES_DIR $*" >/dev/null 2>&1; then
            export POSTGRES_URL="postgresql://postgres:$password@127.0.0.1:$port/postgres"
            return
        fi
    done
    echo "PostgreSQL did not start:" >&2
    cat "$POSTGRES_DIR/log" >&2
    return 1
}

# The argument is pg_ctl's mode of shutdown: fast, or immediate for a crash.
restart_postgres() {
    as_server_user env LC_ALL=C "$(postgres_bin)/pg_ctl" -D "$POSTGRES_DIR/data" -l "$POSTGRES_DIR/log" -m "$1" -w \
        restart >/dev/null
}

stop_postgres() {
    [ -n "${POSTGRES_DIR:-}" ] || return 0
    as_server_user "$(postgres_bin)/pg_ctl" -D "$POSTGRES_DIR/data" -m immediate -w stop >/dev/null 2>&1 || true
    rm -rf "$POSTGRES_DIR"
    POSTGRES_DIR=
}
