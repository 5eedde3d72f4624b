"""A real S3 server, SeaweedFS, on 127.0.0.1."""

import json
import os
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.processes import wait_until

KEY, SECRET = "treadle-tests", "not-a-real-secret"

_INSTALLED = Path(__file__).parents[2] / ".seaweedfs/bin"
_PARTS = ("master", "volume", "filer", "s3")


class Seaweed:
    """Two processes: the storage, and the S3 server in front of it.

    Tests kill only the second, because the storage takes no write for 15 seconds after a start.
    """

    def __init__(self, folder):
        pytest.importorskip("s3fs", reason="s3fs is not installed: install the `s3` extra.")
        self._program = shutil.which("weed", path=f"{_INSTALLED}:{os.environ['PATH']}")
        if self._program is None:
            pytest.skip("SeaweedFS (`weed`) is not installed. `.ci/run` installs it.")
        self._folder = folder
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self._ports = {n: p.getsockname()[1] for n, p in zip(names, probes, strict=True)}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self._processes = {}
        self._secret = SECRET

    def start(self, secret=SECRET):
        """Start whichever process is not running. It then accepts only that secret."""
        if secret != self._secret:
            self.kill()
        ports, self._secret = self._ports, secret
        if "server" not in self._processes:
            options = {
                **{name: port for name, port in ports.items() if not name.startswith("s3")},
                "dir": ".",
                "ip": "127.0.0.1",
                "filer": "true",
                "master.telemetry": "false",
                "master.volumeSizeLimitMB": 256,
                "master.electionTimeout": "200ms",
                "master.heartbeatInterval": "50ms",
                "volume.max": 32,
                "volume.minFreeSpace": "10MiB",
            }
            self._launch("server", options, ports["filer.port"])
        if "s3" not in self._processes:
            user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": secret}]}
            user["actions"] = ["Admin", "Read", "Write", "List", "Tagging"]
            (self._folder / "s3.json").write_text(json.dumps({"identities": [user]}))
            options = {
                "filer": f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}",
                "port": ports["s3.port"],
                "port.grpc": ports["s3.port.grpc"],
                "port.iceberg": 0,
                "config": "s3.json",
            }
            self._launch("s3", options, ports["s3.port"])
        return self

    def _launch(self, command, options, port):
        words = [command, "-ip.bind=127.0.0.1", *(f"-{k}={v}" for k, v in options.items())]
        with (self._folder / "log").open("ab") as log:
            process = self._processes[command] = subprocess.Popen(
                [self._program, *words], cwd=self._folder, stdout=log, stderr=log
            )
        wait_until(lambda: self._answers(process, f"http://127.0.0.1:{port}"))

    def _answers(self, process, url):
        assert process.poll() is None, (self._folder / "log").read_text()[-3000:]
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()
        except urllib.error.HTTPError:
            return True
        except OSError:
            return False
        return True

    def client(self):
        """A connection of the test's own, with no cache."""
        import s3fs

        options = {"use_listings_cache": False, "skip_instance_cache": True}
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint, **options)

    def kill(self, command="s3"):
        if (process := self._processes.pop(command, None)) is not None:
            process.send_signal(signal.SIGKILL)
            process.wait()

    def close(self):
        for command in ("s3", "server"):
            self.kill(command)
        # It makes these beside its ports, and a kill leaves them.
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)
