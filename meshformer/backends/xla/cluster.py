"""Joins several processes into one mesh, through `jax.distributed`.

Between steps, workers communicate through the chief's key-value store, which never waits for a
device.
"""

import atexit
import contextlib
import functools
import itertools
import json
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from meshformer import process
from meshformer.backends.accelerators import visible_gpus
from meshformer.backends.cluster_spec import LOOPBACK, ClusterSpec, cluster_spec
from meshformer.backends.rendezvous import meet
from meshformer.backends.xla import internals
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.watchdog import Watchdog, exit_at_once, heartbeat_timeout
from meshformer.errors import MeshformerError, RunError
from meshformer.program import Cluster

# The timeout is this long because a worker may be waiting for a person or a checkpoint. If a worker
# is lost, the watchdog ends the wait.
_MONTH_MILLISECONDS = 30 * 24 * 3600 * 1000


def _initialize(spec: ClusterSpec) -> None:
    if internals.has_started():
        raise MeshformerError(
            "JAX has already made its devices, so this process cannot join its cluster. "
            "Create the Trainer before anything else uses JAX."
        )
    if not (chief := spec.addresses[0] if spec.addresses else internals.detect_cluster()[0]):
        raise MeshformerError(
            f"{spec.origin} does not say where worker 0 is. Give every worker "
            "JAX_COORDINATOR_ADDRESS=HOST:PORT, with worker 0's host and any free port."
        )
    if not ((port := chief.rpartition(":")[2]).isdecimal() and 0 < int(port) < 2**16):
        raise MeshformerError(f"worker 0's address is {chief}, and must be HOST:PORT.")
    if spec.is_on_loopback:
        chief = f"{LOOPBACK}:{port}"
        internals.bind_cpu_collectives(LOOPBACK)
    # JAX's preemption service would catch SIGTERM, on which we save a checkpoint.
    jax.config.update("jax_enable_preemption_service", False)
    meet(spec, chief)
    jax.distributed.initialize(
        chief,
        spec.size,
        spec.index,
        # Each worker already sees only its own GPUs. By default JAX would use just one of them.
        local_device_ids=range(len(visible_gpus())),
        coordinator_bind_address=chief if spec.is_on_loopback else None,
        initialization_timeout=math.ceil(process.start_timeout()),
        heartbeat_timeout_seconds=heartbeat_timeout(),
    )


class XlaCluster(Cluster):
    def __init__(self, spec: ClusterSpec) -> None:
        self.index, self.size = spec.index, spec.size
        if not jax.distributed.is_initialized():
            _initialize(spec)
        state = internals.distributed_state()
        self._store, self._rounds = state.client, itertools.count()
        self._watchdog = Watchdog(spec, self._store, state.coordinator_address)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        """Leaves the cluster, or exits at once after an uncaught exception.

        In that case the other workers are inside a step, and would never reach the barrier.
        """
        if hasattr(sys, "last_value"):
            exit_at_once(f"worker {self.index} has failed, so the others will end too.")
        self.leave()

    @contextlib.contextmanager
    def naming_lost_workers(self) -> Iterator[None]:
        """When a step fails, gives the watchdog time to report which worker was lost.

        A collective notices a dead worker before the watchdog does, but cannot say which it is.
        """
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._watchdog.await_verdict()
            raise RunError(f"a step failed on worker {self.index}: {error}") from error

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self._watchdog.waiting("step")

    def exchange(self, document: Any) -> list[Any]:
        # A worker is never more than one round ahead of another, so two folders are enough.
        folder = f"exchange/{next(self._rounds) % 2}/"
        with self.naming_lost_workers(), self._watchdog.waiting("exchange"):
            self._store.key_value_set(f"{folder}{self.index}", json.dumps(document), True)
            self._store.wait_at_barrier(folder, _MONTH_MILLISECONDS)
            documents = dict(self._store.key_value_dir_get(folder))
        return [json.loads(documents[f"{folder}{worker}"]) for worker in range(self.size)]

    def leave(self) -> None:
        if not self._watchdog.stopped.is_set():
            self.barrier()
            self._watchdog.stop()
            # No worker may outlive the chief's store.
            jax.distributed.shutdown()


@functools.cache
def join() -> XlaCluster | None:
    """Joins the cluster of this process's job. Returns None if the job has only one process."""
    if cluster_spec().is_on_loopback and not jax.distributed.is_initialized():
        # NCCL opens sockets even for the GPUs of one process, and prefers any other interface.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif not cluster_spec().is_on_loopback and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
        # This value came from the parent process, and would keep NCCL from reaching other machines.
        del os.environ["NCCL_SOCKET_IFNAME"]
    return XlaCluster(cluster_spec()) if cluster_spec().size > 1 else None
