"""PostgreSQL clusters, each in its own directory and on a free loopback port."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg

from tests.support.waiting import wait_until

_AS_OWNER = (
    {"user": "postgres", "group": "postgres", "extra_groups": []}
    if hasattr(os, "geteuid") and os.geteuid() == 0
    else {}
)
_schemas = count()
_SQLITE_FUNCTIONS = """
    CREATE FUNCTION zeroblob(n int) RETURNS bytea AS $$ SELECT decode(repeat('00', n), 'hex') $$
    LANGUAGE sql;
    CREATE FUNCTION replace(data bytea, old bytea, new bytea) RETURNS bytea AS $$
        SELECT decode(replace(encode(data, 'escape'), encode(old, 'escape'), encode(new, 'escape')),
                      'escape')
    $$ LANGUAGE sql;
"""


def find_bin_directory():
    """Return the directory of `initdb` and `pg_ctl`, which Debian keeps off PATH, or None."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: p.parts[-3])
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_postgres(db):
    return str(db).startswith("postgresql://")


def get_schema(db):
    return db.rpartition("schema=")[2]


def connect(db):
    """Open a psycopg connection to the store's schema."""
    options = f"-c search_path={get_schema(db)},public"
    return psycopg.connect(db.partition("?")[0], autocommit=True, options=options)


def execute_tampering(db, sql, parameters):
    """Execute SQLite-dialect `sql` with triggers disabled."""
    sql = re.sub(r"x'([0-9a-f]*)'", r"'\\x\1'::bytea", sql).replace("%", "%%").replace("?", "%s")
    with connect(db) as conn:
        conn.execute("SET session_replication_role = replica")
        values = [v.encode() if isinstance(v, str) and "\\" in v else v for v in parameters]
        assert conn.execute(sql, values).rowcount, f"{sql} changed nothing"
    return True


class Cluster:
    def __init__(self, directory):
        self.directory, self.data, self.port = directory, directory / "data", find_free_port()
        self.running = False

    @property
    def host(self):
        return f"127.0.0.1:{self.port}"

    def make_address(self, *standbys):
        """Return the address of a new, unused schema."""
        hosts = ",".join(cluster.host for cluster in (self, *standbys))
        return f"postgresql://colibri@{hosts}/postgres?schema=log_{next(_schemas)}"

    def run(self, program, *args):
        command = [find_bin_directory() / program, *map(str, args)]
        environment = {name: value for name, value in os.environ.items() if name[:2] != "PG"}
        done = subprocess.run(
            command,
            cwd=self.directory,
            env=environment,
            capture_output=True,
            text=True,
            **_AS_OWNER,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def configure(self, **settings):
        with open(self.data / "postgresql.conf", "a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def start(self):
        self.running = True
        self.run("pg_ctl", "start", "-D", self.data, "-l", self.directory / "log", "--wait")

    def crash(self):
        """Stop the server immediately, without a checkpoint."""
        self.run("pg_ctl", "stop", "-D", self.data, "-m", "immediate", "--wait")
        self.running = False

    def promote(self):
        self.run("pg_ctl", "promote", "-D", self.data, "--wait")

    def execute(self, statement, parameters=None):
        with psycopg.connect(f"postgresql://colibri@{self.host}/postgres", autocommit=True) as conn:
            cursor = conn.execute(statement, parameters)
            return cursor.fetchall() if cursor.description else None


@contextmanager
def run_cluster(*, standby_of=None, **settings):
    """Yield a new cluster, or a streaming standby of `standby_of`. fsync is off by default."""
    memory = Path("/dev/shm")
    has_space = memory.is_dir() and shutil.disk_usage(memory).free > 2 << 30
    parent = memory if has_space and "fsync" not in settings else None
    with tempfile.TemporaryDirectory(prefix="colibri-pg-", dir=parent) as name:
        if _AS_OWNER:
            shutil.chown(name, "postgres", "postgres")
        cluster = Cluster(Path(name))
        common = ("-D", cluster.data, "-U", "colibri", "--no-sync")
        if standby_of:
            source = ("-h", "127.0.0.1", "-p", standby_of.port)
            cluster.run("pg_basebackup", *common, *source, "-R", "--checkpoint=fast")
        else:
            cluster.run("initdb", *common, "-A", "trust", "-E", "UTF8", "--no-locale")
        listen_settings = {"port": cluster.port, "listen_addresses": "127.0.0.1"}
        cluster.configure(wal_retrieve_retry_interval="50ms")
        cluster.configure(
            **{"fsync": "off", **listen_settings, "unix_socket_directories": "", **settings}
        )
        try:
            cluster.start()
            if not standby_of:
                cluster.execute(_SQLITE_FUNCTIONS)
            yield cluster
        finally:
            if cluster.running:
                cluster.crash()


@contextmanager
def run_pooler(cluster):
    """Yield the port of a PgBouncer in transaction mode in front of `cluster`."""
    port = find_free_port()
    (config := cluster.directory / f"pgbouncer-{port}.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={cluster.port} user=colibri\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
    )

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([find_pgbouncer(), "--quiet", config], **_AS_OWNER) as process:
        try:
            wait_until(is_listening)
            yield port
        finally:
            process.kill()


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
