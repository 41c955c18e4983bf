"""Which worker a process is, and which GPUs are its own."""

import json
import logging
import os
import socket
from unittest import mock

import pynvml
import pytest

import meshformer as mf
from meshformer import backends, process
from meshformer.backends import accelerators, cluster_spec, open_backend, resolve_mesh_impl
from meshformer.backends.cluster_spec import ClusterSpec, read_cluster_spec
from meshformer.backends.xla import cluster
from meshformer.backends.xla.devices import claim_gpus
from meshformer.compat import tf
from meshformer.program import Target
from tests.helpers import assert_close, lm, make_batch, tiny_trainer
from tests.processes import launched_by


def spec_of(prefix="", **variables):
    with mock.patch.dict(os.environ, {prefix + name: str(x) for name, x in variables.items()}):
        return read_cluster_spec()


def hosts_of(spec):
    return [address.rpartition(":")[0] for address in spec.addresses]


@pytest.mark.parametrize(
    ("hostlist", "hosts"),
    [
        ("node[8-11]", "node8 node9 node10 node11"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a,gpu-[09-10,012].x,b", "a gpu-09.x gpu-10.x gpu-012.x b"),
    ],
)
def test_slurms_lists_of_hosts(hostlist, hosts):
    count = len(hosts.split())
    step = {"STEP_NUM_TASKS": count, "STEP_TASKS_PER_NODE": f"1(x{count})", "PROCID": 0}
    spec = spec_of("SLURM_", **step, STEP_NODELIST=hostlist)
    assert hosts_of(spec) == hosts.split()
    with pytest.raises(mf.MeshformerError, match="from Slurm: SLURM_STEP_NODELIST is not a list"):
        spec_of("SLURM_", **step, STEP_NODELIST=hostlist + "[")


def test_a_slurm_step():
    step = {"STEP_NUM_TASKS": 5, "STEP_NODELIST": "n[9-11]", "STEP_TASKS_PER_NODE": "2(x2),1"}
    spec = spec_of("SLURM_", **step, PROCID=3)
    assert hosts_of(spec) == ["n9", "n9", "n10", "n10", "n11"]
    assert (spec.index, spec.local_index, spec.local_size) == (3, 1, 2)
    # With --distribution=cyclic, rank 1 is the first task of the second node.
    spec = spec_of("SLURM_", **step, PROCID=1, NODEID=1, LOCALID=0)
    assert (spec.index, spec.local_index) == (2, 0)
    alone = {"STEP_NUM_TASKS": 2, "STEP_NODELIST": "n9", "STEP_TASKS_PER_NODE": 2}
    assert spec_of("SLURM_", **alone, PROCID=0).is_on_loopback


def spec_of_hosts(*hosts, **variables):
    workers = [f"{host}:{2222 + index}" for index, host in enumerate(hosts)]
    config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": 0}}
    return spec_of(TF_CONFIG=json.dumps(config), **variables)


def test_two_names_for_this_machine_are_one_machine():
    spec = spec_of_hosts("localhost", socket.gethostname())
    assert spec.is_on_loopback and spec.local_size == 2
    assert not spec_of_hosts(socket.gethostname(), "far").is_on_loopback


def test_containers_with_their_own_networks_keep_off_loopback(monkeypatch):
    assert spec_of_hosts("node", "node").is_on_loopback
    monkeypatch.setenv("MESHFORMER_SEPARATE_NETWORKS", "1")
    assert not spec_of_hosts("node", "node").is_on_loopback
    spec = spec_of(**launched_by("torchrun", 0) | {"MASTER_ADDR": "node"})
    assert hosts_of(spec) == ["node"] and not spec.is_on_loopback


@pytest.mark.parametrize(("inherited", "kept"), [("lo", None), ("eth0", "eth0")])
def test_a_job_over_several_machines_keeps_nccl_off_loopback(monkeypatch, inherited, kept):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", inherited)
    monkeypatch.setattr(cluster, "cluster_spec", lambda: spec_of_hosts("a", "b"))
    monkeypatch.setattr(cluster, "XlaCluster", mock.Mock())
    cluster.join.__wrapped__()
    assert os.environ.get("NCCL_SOCKET_IFNAME") == kept


def test_open_mpi_and_torchrun():
    spec = spec_of("OMPI_COMM_WORLD_", RANK=11, SIZE=12, LOCAL_RANK=3, LOCAL_SIZE=4)
    assert spec == ClusterSpec("Open MPI", 11, 12, 3, 4)
    assert spec_of("OMPI_COMM_WORLD_", RANK=1, SIZE=2, LOCAL_RANK=1, LOCAL_SIZE=2).is_on_loopback
    ranks = {"RANK": 2, "WORLD_SIZE": 4, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 2}
    spec = spec_of(TORCHELASTIC_RUN_ID="x", MASTER_ADDR="head", **ranks)
    assert spec == ClusterSpec("torchrun", 2, 4, 0, 2, spec.addresses, job="x")
    assert hosts_of(spec) == ["head"] and not spec.is_on_loopback


@pytest.mark.parametrize(
    ("launcher", "variable"),
    [
        ("Slurm", "SLURM_JOB_ID"),
        ("Slurm", "SLURM_STEP_ID"),
        ("Open MPI", "PMIX_NAMESPACE"),
        ("torchrun", "TORCHELASTIC_RUN_ID"),
        ("torchrun", "MASTER_PORT"),
        ("torchrun", "MESHFORMER_JOB_ID"),
    ],
)
def test_each_job_has_a_name_and_a_port_of_its_own(launcher, variable):
    def workers(**more):
        specs = [spec_of(**launched_by(launcher, rank) | more) for rank in (0, 1)]
        assert all(spec.origin == launcher and spec.is_on_loopback for spec in specs)
        (shared,) = {(spec.job, spec.addresses[0]) for spec in specs}
        return shared

    first, second = (workers(**{variable: value}) for value in (41, 42))
    assert first[0] != second[0] and first[1] != second[1]
    assert workers(MESHFORMER_PORT_BASE=8888)[1] == "127.0.0.1:8888"


def test_a_tpu_pod(monkeypatch):
    spec = spec_of("TPU_WORKER_", HOSTNAMES="t0,t1,t2", ID=2)
    assert (spec.index, spec.size, hosts_of(spec)[0], spec.local_size) == (2, 3, "t0", 1)
    # Without those variables, JAX asks the cloud.
    monkeypatch.setitem(read_cluster_spec.__globals__, "has_tpu", lambda: True)
    assert read_cluster_spec() == ClusterSpec()
    monkeypatch.setitem(read_cluster_spec.__globals__, "xla_platform", lambda: "tpu")
    with mock.patch("meshformer.backends.xla.internals.detect_cluster", lambda: ("t0:8476", 4, 3)):
        assert read_cluster_spec() == ClusterSpec("a TPU pod", 3, 4, addresses=("t0:8476",))
        assert spec_of("TPU_WORKER_", HOSTNAMES="t0") == ClusterSpec()


@pytest.mark.parametrize(("hosts", "size"), [(["t0"], 1), (["t0", "t1"], 2)])
def test_a_single_tpu_host_does_not_wait_for_a_chief(monkeypatch, hosts, size):
    """JAX's own detection runs, on a stand-in for what the cloud would tell it."""
    from jax._src.clusters import cloud_tpu_cluster as cloud

    metadata = {"agent-worker-number": "0", "worker-network-endpoints": ",".join(hosts)}
    monkeypatch.setattr(cloud, "get_metadata", lambda key: (metadata.get(key, ""), 200))
    monkeypatch.setattr(cloud.GceTpuCluster, "is_env_present", lambda: True)
    monkeypatch.setattr(cloud.BaseTpuCluster, "wait_for_coordinator", wait := mock.Mock())
    monkeypatch.setitem(read_cluster_spec.__globals__, "has_tpu", lambda: True)
    monkeypatch.setitem(read_cluster_spec.__globals__, "xla_platform", lambda: "tpu")
    assert (read_cluster_spec().size, wait.called) == (size, size > 1)


def test_tf_config_puts_the_chief_first():
    cluster = {"worker": ["b:1", "b:2"], "chief": ["a:1"]}
    config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    spec = spec_of(TF_CONFIG=config)
    assert (spec.index, spec.addresses[0], spec.local_index, spec.local_size) == (2, "a:1", 1, 2)


def test_an_evaluator_is_no_worker(monkeypatch):
    cluster = {"worker": {"10": "c:1", "2": "b:1"}, "evaluator": ["e:1"]}
    worker, evaluator = (
        spec_of(TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": job, "index": index}}))
        for job, index in [("worker", 10), ("evaluator", 0)]
    )
    assert (worker.index, worker.addresses, worker.is_evaluator) == (1, ("b:1", "c:1"), False)
    assert (evaluator.size, evaluator.is_evaluator) == (1, True)
    monkeypatch.setattr("meshformer.api.trainer.cluster_spec", lambda: evaluator)
    with pytest.raises(mf.MeshformerError, match="evaluator, which must not train"):
        tiny_trainer().fit(make_batch())


@pytest.mark.parametrize(
    "config",
    [
        "{",
        "[]",
        '{"cluster": {"worker": ["a:1", "b:1"]}}',
        '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 2}}',
        '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}',
    ],
)
def test_a_bad_tf_config(config):
    with pytest.raises(mf.MeshformerError, match="cannot read the cluster"):
        spec_of(TF_CONFIG=config)


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    """A driver that lists them, and JAX's plugin for CUDA, which a test may take away."""
    # JAX has read that it is to use the CPU.
    open_backend("", "xla")
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda handle: "NVIDIA L4",
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=23034 << 20),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.setattr(accelerators.cuda_driver, "cuda_version", lambda: None)
    plugin = tmp_path / "jax_cuda12_pjrt-1.dist-info" / "entry_points.txt"
    plugin.parent.mkdir()
    plugin.write_text("[jax_plugins]\nxla_cuda12 = jax_plugins.xla_cuda12\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"):
        monkeypatch.delenv(name)
    accelerators.installed_gpus.cache_clear()
    backends._log_once.cache_clear()
    yield plugin
    accelerators.installed_gpus.cache_clear()


@pytest.mark.parametrize(
    ("call", "code", "gpus"),
    [
        ("nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, []),
        ("nvmlDeviceGetMemoryInfo", pynvml.NVML_ERROR_NOT_SUPPORTED, [("NVIDIA L4", None)] * 4),
    ],
)
def test_the_driver_may_be_missing_or_not_know_the_memory(four_gpus, monkeypatch, call, code, gpus):
    assert accelerators.device_memory("gpu", 4) == 23034 << 20
    accelerators.installed_gpus.cache_clear()
    monkeypatch.setattr(pynvml, call, mock.Mock(side_effect=pynvml.NVMLError(code)))
    assert accelerators.installed_gpus() == gpus


def test_a_saved_model_is_exported_on_a_machine_with_a_gpu(four_gpus, tmp_path):
    """The export asks for simd and gets the XLA mesh, which stores equal blocks as one array."""
    trainer = tiny_trainer(**lm("drd", "drd"))
    trainer.save(tmp_path / "run")
    mf.export(tmp_path / "run", tmp_path / "exported")
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    weights = {x.name.removesuffix(":0"): x.numpy() for x in exported.stored}
    assert_close({name: weights[name] for name in trainer.get_weights()}, trainer.get_weights(), 0)


def test_a_gpu_always_gets_xla_and_an_unused_one_is_named(four_gpus, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "meshformer")
    assert mf.HParams().mesh_impl == "auto"
    assert resolve_mesh_impl("auto") == resolve_mesh_impl("xla") == "xla"
    assert not caplog.text
    assert resolve_mesh_impl("placement") == "xla"
    assert open_backend("", "placement").target.mesh_impl == "xla"
    assert caplog.text.count("placement is for one process on a CPU, and this machine has") == 1
    assert "JAX did not use the GPU" in caplog.text

    four_gpus.unlink()
    assert open_backend("", "auto").target == Target("simd", "cpu")
    assert "has a GPU (NVIDIA L4), but this run uses the CPU" in caplog.text
    assert "pip install 'jax[cuda13]'" in caplog.text
    caplog.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    open_backend("", "auto")
    assert not caplog.text
    assert cluster_spec().size == 1


@pytest.mark.parametrize(
    ("visible", "count", "own"),
    [(None, 2, "2,3"), (None, 1, "1"), ("3,1", 1, "1"), ("GPU-a,GPU-b", 2, "GPU-a,GPU-b")],
)
def test_each_worker_gets_its_own_gpus(four_gpus, monkeypatch, visible, count, own):
    """In the last case the scheduler has given each worker its own already."""
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    claim_gpus(count, ClusterSpec("Slurm", 3, 4, 1, 2))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == own


def test_local_workers_never_share_a_gpu(four_gpus, monkeypatch):
    monkeypatch.setenv(process.LIFELINE_VARIABLE, "3")
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}
    spec = spec_of(
        TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 1}})
    )
    with pytest.raises(
        mf.MeshformerError, match="2 workers here need 4 GPUs each, and there are 4"
    ):
        claim_gpus(4, spec)
