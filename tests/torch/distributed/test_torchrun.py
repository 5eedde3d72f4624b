"""Under the real launcher."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid

import pytest

from tests.support import compare
from tests.support.processes import TIMEOUT, free_port, wait_until


@pytest.fixture
def torchrun(tmp_path, launch):
    started = []

    def start(options, trouble, prefix=(), **variables):
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options.split()]
        env = {**os.environ, **variables}
        log = (tmp_path / f"launcher-{len(started)}.log").open("w")
        with log:
            command += [launch.scripts / "interrupted.py", tmp_path / "run", trouble]
            started.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        return started[-1]

    yield start
    for launcher in started:
        launcher.terminate()
        launcher.wait(TIMEOUT)
    for log in sorted(tmp_path.glob("launcher-*.log")):
        print(log.read_text())


def one_node():
    return f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"


def assert_as_if_unbroken(tmp_path, launch):
    launch.job(1, "interrupted.py", tmp_path / "whole", "none")
    compare.assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_max_restarts_recovers_from_a_killed_worker(tmp_path, torchrun, launch):
    assert torchrun(f"{one_node()} --max-restarts 1", "die").wait(2 * TIMEOUT) == 0
    assert '"restarts": 1' in (tmp_path / "run/run.json").read_text()
    assert_as_if_unbroken(tmp_path, launch)


def test_sigterm_to_the_launcher_leaves_a_checkpoint(tmp_path, torchrun):
    launcher, flag = torchrun(one_node(), "endless"), tmp_path / "run.flag"
    wait_until(flag.exists)
    launcher.terminate()
    wait_until(lambda: "closing signal" in (tmp_path / "launcher-0.log").read_text())
    flag.write_text("")
    assert launcher.wait(TIMEOUT) != 0
    assert (
        compare.saved_steps(tmp_path / "run")[-1] == compare.rows(tmp_path / "run")[-1]["step"] >= 7
    )
    assert '"status": "paused"' in (tmp_path / "run/run.json").read_text()


@pytest.fixture
def namespaces():
    """Two network namespaces, joined by one cable and to nothing else."""
    if shutil.which("ip") is None:
        pytest.skip("Network namespaces need the `ip` program, from iproute2.")
    names = [f"treadle-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for number, name in enumerate(names, start=1):
        commands += [f"-n {name} address add 10.231.0.{number}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        for command in commands:
            done = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"Network namespaces cannot be made here: {done.stderr.strip()}")
        yield names
    finally:
        for name in names:
            kill_everything_in(name)
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def kill_everything_in(namespace):
    listed = subprocess.run(["ip", "netns", "pids", namespace], capture_output=True, text=True)
    for pid in listed.stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def test_a_node_is_killed_and_the_other_goes_on_alone(tmp_path, namespaces, torchrun, launch):
    def node(number):
        timing = "last_call_timeout=20,keep_alive_interval=1,keep_alive_max_attempt=8"
        options = (
            "--nnodes 1:2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-id job "
            f"--rdzv-endpoint 10.231.0.1:29400 --local-addr 10.231.0.{number} "
            f"--rdzv-conf is_host={int(number == 1)},{timing}"
        )
        prefix = ("ip", "netns", "exec", namespaces[number - 1])
        return torchrun(options, "wait", prefix, GLOO_SOCKET_IFNAME="wire")

    survivor, victim = node(1), node(2)
    wait_until((tmp_path / "run.flag").exists)
    kill_everything_in(namespaces[1])
    assert (victim.wait(TIMEOUT), survivor.wait(2 * TIMEOUT)) == (-signal.SIGKILL, 0)
    assert '"restarts": 1' in (tmp_path / "run/run.json").read_text()
    assert_as_if_unbroken(tmp_path, launch)
