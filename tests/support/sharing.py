"""What machines share, on loopback: an S3 server, a dask scheduler and workers, each with folders of its own."""

import contextlib
import logging
import os
import re
import socket
import subprocess
import sys
import threading

import msgspec
import pytest

from pipeline.state.key import Key
from tests.support.kiln import Kiln
from tests.support.processes import wait_until
from tests.support.small_onnx import write_dense

SECRET = "s3cr3t-of-the-bucket"
SIGNED = {"MODELKILN_SIGNING_KEY": "s3cr3t-of-the-signer"}


def machine(folder, models=(("m", 0),), **env):
    """A checkout whose local cache holds no model. `models` are names, with the seeds of their weights."""
    kiln = Kiln(folder / "checkout", folder / "cache").probed()
    for name, seed in models:
        write_dense(kiln.folder / f"{name}.onnx", seed)
    kiln.registry({name: {"onnx": {"network": f"{name}.onnx"}} for name, _ in models})
    (folder / "tmp").mkdir()
    kiln.env = {"TMPDIR": str(folder / "tmp"), "MODELKILN_REMOTE_TIMEOUT": "120", "NO_PROXY": "127.0.0.1", **env}
    return kiln


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def key_of(kiln, task, target="cpu"):
    return msgspec.convert(kiln.receipt(task, target)["key"], Key).digest


class S3:
    def __init__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        port = self._server.get_host_and_port()[1]
        self.bucket, self.endpoint = f"kiln-{port}", f"http://127.0.0.1:{port}"
        self.env = {
            "MODELKILN_REMOTE": f"s3://{self.bucket}/cache",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        self.client = boto3.session.Session("dummy", SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint
        )
        self.client.create_bucket(Bucket=self.bucket)

    def put(self, name, content):
        self.client.put_object(Bucket=self.bucket, Key=f"cache/v1/{name}", Body=content)

    def close(self):
        if self._server:
            self._server.stop()
            self._server._server.server_close()  # or its port would still accept
            self._server = None


@contextlib.contextmanager
def ftp_server(folder):
    """Gives its URL, and a function that drops every connection, as a server does with idle ones."""
    authorizers, handlers, servers = (
        pytest.importorskip(f"pyftpdlib.{name}") for name in ("authorizers", "handlers", "servers")
    )
    folder.mkdir()
    sockets, stop = [], threading.Event()

    class Handler(handlers.FTPHandler):
        authorizer, auth_failed_timeout = authorizers.DummyAuthorizer(), 0.001

        def on_connect(self):
            sockets.append(self.socket)

    def drop_connections():
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def work():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    Handler.authorizer.add_user("me", "s3cr3t", str(folder), perm="elradfmw")
    server, here = servers.FTPServer(("127.0.0.1", 0), Handler), os.getcwd()
    (thread := threading.Thread(target=work)).start()
    try:
        yield f"ftp://me:s3cr3t@127.0.0.1:{server.address[1]}", drop_connections
    finally:
        stop.set()
        thread.join()
        os.chdir(here)  # the server changes it


class Process:
    """One that runs until it is ended, with its output in a file."""

    def __init__(self, command, folder, env):
        self._path = folder / "output"
        with self._path.open("wb") as file:
            self.process = subprocess.Popen(
                command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT
            )

    @property
    def output(self):
        return self._path.read_text()

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.output) or self.process.poll() is not None)
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def close(self):
        self.process.kill()
        self.process.wait()


class Cluster(contextlib.ExitStack):
    """The scheduler is dask's own program, and cannot import modelkiln."""

    def __init__(self, folder, protocol="tcp", python=sys.executable, **env):
        super().__init__()
        (folder / "scheduler").mkdir(parents=True)
        command = [python, "-P", "-m", "distributed.cli.dask_scheduler", "--protocol", protocol]
        command += ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.scheduler = self._keep(Process(command, folder / "scheduler", os.environ | env))
        self.address = self.scheduler.wait_for(r"Scheduler at: +(\S+)\n")[1]
        self.variable = f"cluster={self.address}"

    def _keep(self, process):
        self.callback(process.close)
        return process

    def join(self, *kilns, arguments=("target=cpu", "-n", "1")):
        commands = {kiln: [*kiln.command, "worker", self.address, *arguments] for kiln in kilns}
        workers = [self._keep(Process(command, kiln.folder, kiln.environment())) for kiln, command in commands.items()]
        for worker in workers:
            worker.name = worker.wait_for(r"(\S+) joined")[1]
        return workers
