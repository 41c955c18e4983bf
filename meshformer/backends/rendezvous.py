"""The workers of one job meet at the chief's port, before JAX's coordinator takes that port over.

The coordinator cannot tell jobs apart. It shares its port with a second coordinator, and it ends
its own job when another job's worker connects. So a process contacts the coordinator only after it
has met the other workers of its job. This guards against accidents, and is not authentication.
"""

import contextlib
import errno
import socket
import time

from meshformer import process
from meshformer.backends.cluster_spec import LOOPBACK, PORT_VARIABLE, ClusterSpec
from meshformer.errors import RunError

# The chief sends its greeting first, so that a worker sends nothing to an unrelated program. The
# worker answers with its index, and the chief replies with one of these two messages.
_START, _TAKEN = b"start\n", b"taken\n"
_REPLY_SECONDS, _RETRY_SECONDS = 5, 0.1


def meet(spec: ClusterSpec, chief: str) -> None:
    """Waits until all of the job's workers have arrived, and the chief's port is free again."""
    host, _, port = chief.rpartition(":")
    deadline = time.monotonic() + process.start_timeout()
    if spec.index == 0:
        _await_workers(spec, int(port), deadline)
    else:
        _report_to_chief(spec, host.strip("[]"), int(port), deadline)


def _greeting(spec: ClusterSpec) -> bytes:
    return f"meshformer job {spec.job!r} of {spec.size} workers\n".encode()


def _conflict_error(spec: ClusterSpec, what: str) -> RunError:
    if spec.origin == "TF_CONFIG":
        remedy = "Give each job its own ports in TF_CONFIG, and all of its workers the same cluster"
    else:
        remedy = f"Give this job a free port with {PORT_VARIABLE} or JAX_COORDINATOR_ADDRESS"
    return RunError(f"{what}, so worker {spec.index} stops. {remedy}.")


def _timeout_error(spec: ClusterSpec, missing: list[int]) -> RunError:
    return RunError(
        f"{spec.describe_all(missing)} did not start within "
        f"{process.start_timeout():.0f} s. Check that every worker runs and can reach worker 0, "
        "or raise --worker_timeout."
    )


def _listen(spec: ClusterSpec, port: int) -> socket.socket:
    both = not spec.is_on_loopback and socket.has_dualstack_ipv6()
    address = LOOPBACK if spec.is_on_loopback else "", port
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=spec.size, dualstack_ipv6=both)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise _conflict_error(spec, f"another job or program is using port {port}") from None


def _is_waiting(connection: socket.socket) -> bool:
    """Whether a worker is still connected. After its index, it sends nothing more."""
    connection.setblocking(False)
    try:
        connection.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _await_workers(spec: ClusterSpec, port: int, deadline: float) -> None:
    workers: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as admitted:
        with _listen(spec, port) as server:
            while len(workers) < spec.size - 1:
                if (left := deadline - time.monotonic()) <= 0:
                    raise _timeout_error(spec, sorted({*range(1, spec.size)} - workers.keys()))
                server.settimeout(left)
                # A client that does not answer with an index is not one of our workers.
                with contextlib.suppress(OSError, ValueError), server.accept()[0] as connection:
                    connection.settimeout(_REPLY_SECONDS)
                    connection.sendall(_greeting(spec))
                    index = int(connection.recv(32))
                    if index in workers and _is_waiting(workers[index]):
                        connection.sendall(_TAKEN)
                    elif 0 < index < spec.size:
                        workers[index] = admitted.enter_context(connection.dup())
                if len(workers) == spec.size - 1:
                    # A worker that has died while it waited may be started again.
                    workers = {index: x for index, x in workers.items() if _is_waiting(x)}
        for connection in workers.values():
            connection.sendall(_START)


def _report_to_chief(spec: ClusterSpec, host: str, port: int, deadline: float) -> None:
    greeting, has_met = _greeting(spec), False
    while (left := deadline - time.monotonic()) > 0:
        # The chief may not be listening yet, or may be started again while we wait.
        with (
            contextlib.suppress(OSError),
            socket.create_connection((host, port), _REPLY_SECONDS) as connection,
        ):
            connection.settimeout(left)
            if (heard := connection.recv(1024)) == greeting:
                has_met = True
                connection.sendall(str(spec.index).encode())
                if (answer := connection.recv(32)) == _START:
                    return
                if answer == _TAKEN:
                    raise _conflict_error(
                        spec, f"the job at {host}:{port} already has a worker {spec.index}"
                    )
            elif not greeting.startswith(heard):
                raise _conflict_error(spec, f"another job or program is listening at {host}:{port}")
        time.sleep(_RETRY_SECONDS)
    if has_met:
        raise RunError("another worker did not start in time. The log of worker 0 names it.")
    raise _timeout_error(spec, [0])
