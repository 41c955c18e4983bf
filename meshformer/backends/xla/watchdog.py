"""Ends this process when another worker is lost or a step hangs, since collectives never time out.

JAX's own heartbeats decide that a worker is lost, and JAX then aborts the process. They are used
because they do not need the GIL, which a healthy worker may hold for minutes while it lowers a
program. Our heartbeats add which worker has fallen silent, and what each worker is waiting for.
"""

import contextlib
import ctypes
import itertools
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from meshformer import process
from meshformer.backends.cluster_spec import ClusterSpec
from meshformer.backends.xla.runtime import jax
from meshformer.errors import printable

_LIBC = ctypes.CDLL(None)
_RESUME = "The same command resumes from the last checkpoint."


def heartbeat_timeout() -> int:
    """The seconds of silence after which JAX treats a worker as lost.

    The rest of the worker timeout is left for the other workers to learn of it.
    """
    return math.ceil(0.6 * process.worker_timeout())


def exit_at_once(message: str) -> NoReturn:
    """Prints an error and exits, even if the main thread is blocked inside a collective."""
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)
    os._exit(1)


def _is_refused(address: str, seconds: float) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), seconds).close()
    except OSError as error:
        return not isinstance(error, TimeoutError)
    return False


def _delay_abort() -> None:
    """Makes a thread that aborts sleep first, so that the watchdog can name the cause and exit.

    The signal handler is C's `sleep`, since no Python code could safely run there. Its argument is
    the signal's number, so it sleeps for six seconds. glibc's `sysv_signal` also resets the handler
    when it is called, which `_may_be_aborting` detects.
    """
    getattr(_LIBC, "sysv_signal", _LIBC.signal)(signal.SIGABRT, _LIBC.sleep)


def _may_be_aborting() -> bool:
    """Whether SIGABRT's handler was reset, by an abort or by the likes of `faulthandler`."""
    # The buffer is large enough for any `struct sigaction`, whose first field is the handler.
    action = (ctypes.c_void_p * 32)()
    _LIBC.sigaction(signal.SIGABRT, None, action)
    return action[0] is None


class Watchdog:
    """Sends and watches heartbeats through the key-value `store` at the address `chief`."""

    def __init__(self, spec: ClusterSpec, store: Any, chief: str) -> None:
        self._spec, self._store, self._chief = spec, store, chief
        peers = range(1, spec.size) if spec.index == 0 else [0]
        self._heard = dict.fromkeys(peers, time.monotonic())
        # What each worker is waiting for, as "KIND NUMBER", or "" while it is busy on the host.
        self._waits, self._numbers = dict.fromkeys(range(spec.size), ""), itertools.count()
        self._interval = min(1.0, process.worker_timeout() / 20)
        self.stopped = threading.Event()
        _delay_abort()
        # Sending and watching need separate threads, since a call to the store blocks if the chief
        # hangs.
        self._threads = [threading.Thread(target=x, daemon=True) for x in (self._beat, self._watch)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self.stopped.set()
        for thread in self._threads:
            thread.join()

    def await_verdict(self) -> None:
        """Gives the watchdog the time to end the process, if a peer has died."""
        self.stopped.wait(heartbeat_timeout() + 2 + 2 * self._interval)

    @contextlib.contextmanager
    def waiting(self, kind: str) -> Iterator[None]:
        """Marks a wait for other workers, in a `step` or in an `exchange` of messages."""
        own = self._spec.index
        before, self._waits[own] = self._waits[own], f"{kind} {next(self._numbers)}"
        try:
            yield
        finally:
            self._waits[own] = before

    def _beat(self) -> None:
        """Sends heartbeats as counters in the chief's store or, on the chief, reads them.

        A write that succeeds shows that the chief is alive.
        """
        own, seen = self._spec.index, dict[str, str]()
        for beat in itertools.count():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                if own == 0:
                    before, seen = seen, dict(self._store.key_value_dir_get("beats/"))
                    for key, value in seen.items() - before.items():
                        peer = int(key.split("/")[1])
                        self._heard[peer] = time.monotonic()
                        self._waits[peer] = value.partition(":")[2]
                else:
                    self._store.key_value_set(f"beats/{own}", f"{beat}:{self._waits[own]}", True)
                    self._heard[0] = time.monotonic()
            if self.stopped.wait(self._interval):
                return

    def _silent(self) -> dict[int, float]:
        """The peers that may be lost, with the seconds since each was heard."""
        silences = {peer: time.monotonic() - heard for peer, heard in self._heard.items()}
        return {peer: x for peer, x in silences.items() if x > heartbeat_timeout() / 3}

    def _watch(self) -> None:
        waits, since = dict(self._waits), time.monotonic()
        abort_ends = -math.inf
        while not self.stopped.wait(self._interval):
            if _may_be_aborting():
                # A lost peer may show up at any time while the aborting thread sleeps.
                abort_ends = time.monotonic() + signal.SIGABRT
                _delay_abort()
            if time.monotonic() < abort_ends and (loss := self._loss()):
                exit_at_once(f"{loss}. {_RESUME}")
            # Only the chief knows what every worker waits for. A silent worker's last report may be
            # out of date, so it does not count as a hang.
            before, waits = waits, dict(self._waits)
            if waits != before or not all(waits.values()) or self._silent():
                since = time.monotonic()
            elif time.monotonic() - since > process.hang_timeout():
                exit_at_once(self._hang(waits))

    def _loss(self) -> str | None:
        """Names the peers that refuse a connection or are silent, if there are any."""
        if self._spec.index and _is_refused(self._chief, self._interval):
            return f"{self._spec.describe(0)} has died, or its connection is lost"
        if silent := self._silent():
            verb = "has" if len(silent) == 1 else "have"
            names = self._spec.describe_all(list(silent))
            return f"{names} {verb} not answered for {min(silent.values()):.0f} s"
        return None

    def _hang(self, waits: dict[int, str]) -> str:
        stuck = [worker for worker, wait in waits.items() if wait.startswith("step")]
        names = self._spec.describe_all(stuck or list(waits))
        return (
            f"all workers are alive, but a step has not ended for {process.hang_timeout():.0f} s "
            f"on {names}. Check the devices and the links between "
            f"them or, if a step takes that long, raise --worker_timeout. {_RESUME}"
        )
