"""Finds this process's rank and the number of workers in its launcher's environment."""

import functools
import json
import math
import os
import re
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from meshformer import process
from meshformer.backends.accelerators import has_tpu, xla_platform
from meshformer.errors import MeshformerError
from meshformer.io.units import counted

LOOPBACK = "127.0.0.1"
PORT_VARIABLE = "MESHFORMER_PORT_BASE"
# Set to 1 where workers on one machine cannot reach each other on loopback, as in containers.
NETWORKS_VARIABLE = "MESHFORMER_SEPARATE_NETWORKS"
# Linux uses ports from 32768 up for outgoing connections, and Kubernetes uses those from 30000.
_PORTS = range(20000, 30000)
_TF_CONFIG_EXAMPLE = (
    'TF_CONFIG looks like {"cluster": {"worker": ["a:2222", "b:2222"]}, '
    '"task": {"type": "worker", "index": 0}}.'
)


@dataclass(frozen=True)
class ClusterSpec:
    """This process's place among the workers of a job.

    Worker 0 is the chief. `origin` names the launcher. `local_index` and `local_size` count only
    the workers on this machine.
    """

    origin: str = ""
    index: int = 0
    size: int = 1
    local_index: int = 0
    local_size: int = 1
    # Each worker's `host:port`. Some launchers give only the chief's address, or none.
    addresses: tuple[str, ...] = ()
    # Whether this is TF_CONFIG's `evaluator`, which works alone and does not join the cluster.
    is_evaluator: bool = False
    # Whether the workers on this machine are known to see the same GPUs.
    sees_shared_gpus: bool = False
    # An id that all workers of one job share, and that differs between concurrent jobs.
    job: str = ""

    @property
    def shares_machine(self) -> bool:
        return self.local_size == self.size

    @property
    def is_on_loopback(self) -> bool:
        is_local = self.shares_machine or {*map(_host, self.addresses)} == {LOOPBACK}
        return is_local and _shares_loopback()

    def describe(self, worker: int) -> str:
        address = f" ({self.addresses[worker]})" if worker < len(self.addresses) else ""
        return f"worker {worker}{address}"

    def describe_all(self, workers: Sequence[int]) -> str:
        """Names the first four of these workers, and counts the rest."""
        more = f" and {len(workers) - 4} more" if len(workers) > 4 else ""
        return ", ".join(map(self.describe, workers[:4])) + more

    def devices_each(self, axes: Mapping[str, int]) -> int:
        if (total := math.prod(axes.values())) % self.size:
            raise MeshformerError(
                f"the mesh has {counted(total, 'device')}, which {self.size} workers cannot share "
                f"equally. Choose a mesh_shape of a multiple of {self.size}, such as "
                f"all:{self.size}."
            )
        return total // self.size


def _host(address: str) -> str:
    host = address.rpartition(":")[0]
    return LOOPBACK if host in ("localhost", "[::1]") or host.startswith("127.") else host


def _shares_loopback() -> bool:
    return os.environ.get(NETWORKS_VARIABLE) != "1"


def _own_hosts() -> set[str]:
    """This machine's host names and addresses, found without a DNS lookup."""
    import psutil

    name, interfaces = socket.gethostname().lower(), psutil.net_if_addrs().values()
    return {name, name.partition(".")[0], *(x.address for each in interfaces for x in each)}


def _job(*variables: str) -> str:
    """An id for the job, from the launcher's `variables` and the user's own job variable."""
    values = (os.environ.get(name) for name in (*variables, process.JOB_VARIABLE))
    return ".".join(filter(None, values))


def _port(job: str) -> int:
    """Worker 0's port. It follows from the job's id, so all workers know it in advance."""
    return int(os.environ.get(PORT_VARIABLE, _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]))


def _from_addresses(origin: str, addresses: Sequence[str], index: int, **more: Any) -> ClusterSpec:
    if not 0 <= index < len(addresses):
        raise ValueError(
            f"this process, number {index}, is not among {counted(len(addresses), 'worker')}"
        )
    own = _own_hosts()
    hosts = [LOOPBACK if x.strip("[]").lower() in own else x for x in map(_host, addresses)]
    here = [i for i, host in enumerate(hosts) if host == hosts[index]]
    return ClusterSpec(
        origin, index, len(addresses), here.index(index), len(here), tuple(addresses), **more
    )


def _tf_config() -> ClusterSpec | None:
    if not (text := os.environ.get("TF_CONFIG")):
        return None
    config = json.loads(text)
    jobs, task = config.get("cluster", {}), config.get("task", {})
    if task.get("type") == "evaluator":
        return ClusterSpec("TF_CONFIG", is_evaluator=True)
    jobs = {job: members for job, members in jobs.items() if job != "evaluator"}
    # Each job is a list of addresses, or a dict from index to address.
    found = {
        (job, int(index)): address
        for job, members in jobs.items()
        for index, address in (members.items() if isinstance(members, dict) else enumerate(members))
    }
    tasks = dict(sorted(found.items()))
    if len(tasks) <= 1:
        return ClusterSpec()
    if others := jobs.keys() - {"chief", "worker"}:
        raise ValueError(
            f"only chief, worker and evaluator jobs take part, not {', '.join(others)}"
        )
    if len(jobs.get("chief", ())) > 1:
        raise ValueError("there can be only one chief")
    if (own := (task.get("type"), int(task.get("index", -1)))) not in tasks:
        raise ValueError(
            f"this process, {task.get('type')} {task.get('index')}, is not in the cluster"
        )
    return _from_addresses(
        "TF_CONFIG",
        list(tasks.values()),
        list(tasks).index(own),
        sees_shared_gpus=process.is_launched(),
        job=_job() or f"{zlib.crc32(str(tasks).encode()):08x}",
    )


def _slurm() -> ClusterSpec | None:
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1":
        return None
    import hostlist

    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    try:
        hosts = hostlist.expand_hostlist(os.environ["SLURM_STEP_NODELIST"])
    except hostlist.BadHostlist as error:
        raise ValueError(f"SLURM_STEP_NODELIST is not a list of hosts ({error})") from error
    nodes = zip(
        [LOOPBACK] if len(hosts) == 1 and _shares_loopback() else hosts, counts, strict=True
    )
    job = _job("SLURM_JOB_ID", "SLURM_STEP_ID")
    addresses = [f"{host}:{_port(job)}" for host, count in nodes for _ in range(count)]
    # Workers are numbered node by node, however Slurm has distributed its ranks.
    index = int(os.environ["SLURM_PROCID"])
    if {"SLURM_NODEID", "SLURM_LOCALID"} <= os.environ.keys():
        index = sum(counts[: int(os.environ["SLURM_NODEID"])]) + int(os.environ["SLURM_LOCALID"])
    return _from_addresses("Slurm", addresses, index, job=job)


def _from_ranks(origin: str, names: Sequence[str], job: str, host: str | None) -> ClusterSpec:
    """The cluster of a launcher that gives each process a rank.

    `names` are the environment variables for the rank, the size, the local rank and the local size.
    """
    index, size, local_index, local_size = (int(os.environ[name]) for name in names)
    host = LOOPBACK if local_size == size and _shares_loopback() else host
    address = os.environ.get("JAX_COORDINATOR_ADDRESS") or (host and f"{host}:{_port(job)}")
    addresses = (address,) if address else ()
    return ClusterSpec(origin, index, size, local_index, local_size, addresses, job=job)


def _open_mpi() -> ClusterSpec | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    names = [f"OMPI_COMM_WORLD_{x}" for x in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    return _from_ranks("Open MPI", names, _job("PMIX_NAMESPACE"), None)


def _torchrun() -> ClusterSpec | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    # The run's id is "none" unless the user gives one, so MASTER_PORT tells jobs apart. We cannot
    # use that port ourselves, since torchrun's store may be listening on it.
    job = _job("TORCHELASTIC_RUN_ID", "MASTER_PORT")
    return _from_ranks("torchrun", names, job, os.environ["MASTER_ADDR"])


def _tpu_pod() -> ClusterSpec | None:
    listed = os.environ.get("TPU_WORKER_HOSTNAMES")
    if listed and "MEGASCALE_NUM_SLICES" not in os.environ:
        if len(hosts := listed.split(",")) == 1:
            return None
        job = _job() or hosts[0]
        addresses = [f"{host}:{_port(job)}" for host in hosts]
        return _from_addresses("a TPU pod", addresses, int(os.environ["TPU_WORKER_ID"]), job=job)
    if not has_tpu() or xla_platform() != "tpu":
        return None
    from meshformer.backends.xla.internals import detect_cluster

    chief, size, index = detect_cluster()
    return ClusterSpec("a TPU pod", index, size, addresses=(chief,), job=_job()) if chief else None


# The first launcher found applies. mpirun and torchrun come before Slurm, because they may run
# inside a Slurm step and start the workers themselves.
_READERS: dict[str, Callable[[], ClusterSpec | None]] = {
    "TF_CONFIG": _tf_config,
    "Open MPI": _open_mpi,
    "torchrun": _torchrun,
    "Slurm": _slurm,
    "the TPU pod": _tpu_pod,
}


def read_cluster_spec() -> ClusterSpec:
    for origin, read in _READERS.items():
        try:
            if spec := read():
                return spec
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            reason = f"{error} is not set" if isinstance(error, KeyError) else error
            example = f"\n{_TF_CONFIG_EXAMPLE}" if origin == "TF_CONFIG" else ""
            raise MeshformerError(
                f"cannot read the cluster from {origin}: {reason}.{example}"
            ) from error
    return ClusterSpec()


cluster_spec = functools.cache(read_cluster_spec)
