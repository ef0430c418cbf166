"""Workers that are forked from a process which has done their imports. On a tiny model, those take most of the time.

The worker's code is the real one. A diagnosis in a process of its own or under another release starts its workers as
a user's does, and so does every one off Linux.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from tests.commands import ROOT

_MESSAGE_BYTES = 1 << 17
_lock, _templates = threading.Lock(), {}


def install():
    from ovdebug.experiments import channel

    def start(command, **how):
        place, function = json.loads(command[2]), command[3]
        if place["release"]:
            return subprocess.Popen(command, **how)
        return _Worker(place, function, command[4:], how)

    if sys.platform == "linux":
        channel.subprocess = SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)


def _template(function):
    """Libraries read the environment as they load, so another one needs another template."""
    wanted = {key: value for key, value in os.environ.items() if not key.startswith(("OVDEBUG_", "PYTEST_"))}
    environment, orders, _ = _templates.get(function, (None, None, None))
    if environment != wanted:
        if orders:
            orders.close()
        orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", "tests.warm_workers", function]
            _templates[function] = wanted, orders, subprocess.Popen(command, stdin=theirs, cwd=ROOT)
    return orders


class _Worker:
    """As much of a `Popen` as a channel uses."""

    def __init__(self, place, function, arguments, how):
        (jobs, to_worker), (from_worker, replies), (news, told) = (os.pipe() for _ in range(3))
        order = json.dumps([place, arguments, str(how["cwd"] or Path.cwd()), how["env"]]).encode()
        with _lock:
            socket.send_fds(_template(function), [order], [jobs, replies, how["stderr"].fileno(), told])
        for one in (jobs, replies, told):
            os.close(one)
        self.stdin, self.stdout = os.fdopen(to_worker, "w", encoding="utf-8"), os.fdopen(from_worker, encoding="utf-8")
        self._news, self._status = os.fdopen(news), None
        self._pid = None

    @property
    def pid(self):
        """Asking waits for the template's imports, so it is put off."""
        self._pid = self._pid or int(self._news.readline())
        return self._pid

    def kill(self):
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self):
        if self._status is None and self.pid:
            with self._news:
                self._status = int(self._news.readline())
        return self._status


def _serve(function):
    from ovdebug import telemetry
    from ovdebug.experiments import worker

    telemetry.opt_out()
    worker.load("ovdebug.experiments.running", "ovdebug.diagnosis.diagnoser")
    if function.endswith("original"):
        sys.modules["sklearn"] = None
        worker.load(*worker.TRANSFORMERS, "transformers.models.llama.modeling_llama")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders = socket.socket(fileno=os.dup(0))
    while (received := socket.recv_fds(orders, _MESSAGE_BYTES, 4))[0]:
        if not os.fork():
            orders.close()
            _watch(worker.ours(function), json.loads(received[0]), received[1])
        for one in received[1]:
            os.close(one)


def _watch(serve, order, descriptors):
    """Start the worker, and tell its process id and then its exit status."""
    *streams, told = descriptors
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (pid := os.fork()):
        os.close(told)
        _work(serve, *order, streams)
    for one in streams:
        os.close(one)
    with suppress(OSError):
        os.write(told, b"%d\n" % pid)
        os.write(told, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _work(serve, place, arguments, folder, environment, streams):
    from ovdebug.releases.processes import arrive

    try:
        for number, one in enumerate(streams):
            os.dup2(one, number)
            os.close(one)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv[1:], sys.path[:], tempfile.tempdir = arguments, place["home"]["paths"], None
        arrive(place)
        serve()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1])
