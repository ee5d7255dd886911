# shellcheck shell=bash
# What the tests of outputs need. Only `scripts/setup outputs` installs it.

CHDB=$TARGET_DIR/toolchains/chdb

# ClickHouse's current engine as a Python library, Debian's old server with ZooKeeper for a cluster, and a Kafka client.
set_up_outputs() {
    local missing=()
    has clickhouse-server || [ -x /usr/sbin/clickhouse-server ] || missing+=(clickhouse-server)
    [ -e /usr/share/java/zookeeper.jar ] && has java || missing+=(zookeeper)
    has kcat || missing+=(kcat)
    [ ${#missing[@]} = 0 ] || (install_packages "${missing[@]}") || echo "setup: going on without ${missing[*]}" >&2

    cmp -s tests/clickhouse/requirements.txt "$CHDB/installed" && return
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    echo "setup: installing chDB into $CHDB" >&2
    python3 -m venv --clear "$CHDB"
    "$CHDB/bin/pip" install -q --no-deps -r tests/clickhouse/requirements.txt
    cp tests/clickhouse/requirements.txt "$CHDB/installed"
}
