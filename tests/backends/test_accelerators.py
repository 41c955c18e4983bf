"""Finding and arranging GPUs and TPUs, with stand-ins for their drivers and devices."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pynvml
import pytest
from jax._src import lib, lru_cache

import meshformer as mf
from meshformer.backends import accelerators, cuda_driver
from meshformer.backends.xla import compilation_cache, devices, options
from meshformer.backends.xla.runtime import jax

# Two GPUs under a driver for CUDA 12.8. Like the real one, it obeys CUDA_VISIBLE_DEVICES.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
static int count = -1;
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuInit(unsigned flags) { count = getenv("CUDA_VISIBLE_DEVICES") ? 1 : 2; return 0; }
int cuDeviceGetCount(int *found) { *found = count; return count < 0 ? 3 : 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "NVIDIA L4 %d", device);
  return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 24ul << 30; return 0; }
"""


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine with CUDA's driver library, and with neither nvidia-smi nor its library."""
    if not shutil.which("cc"):
        pytest.skip("the stand-in for the driver needs a C compiler")
    library = tmp_path / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-o", library, "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(cuda_driver, "_LIBRARY", str(library))
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=missing))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("JAX_PLATFORMS")
    accelerators.installed_gpus.cache_clear()
    yield
    accelerators.installed_gpus.cache_clear()


def test_a_container_that_can_only_compute_finds_its_gpus(container, monkeypatch, caplog):
    assert accelerators.installed_gpus() == [("NVIDIA L4 0", 24 << 30), ("NVIDIA L4 1", 24 << 30)]
    monkeypatch.setattr(accelerators, "_cuda_plugins", lambda: [])
    accelerators.warn_of_unused_gpus()
    assert "To use the GPU, run `pip install 'jax[cuda12]'`" in caplog.text
    monkeypatch.setattr(accelerators, "_cuda_plugins", lambda: [12])
    assert accelerators.xla_platform() == "gpu"


def test_a_driver_that_is_too_old_for_jax_stops_the_run(container, monkeypatch, caplog):
    monkeypatch.setattr(accelerators, "_cuda_plugins", lambda: [13])
    with pytest.raises(mf.MeshformerError, match=r"for CUDA 13.*runs CUDA 12.*'jax\[cuda12\]'"):
        accelerators.warn_of_unused_gpus()
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    accelerators.warn_of_unused_gpus()
    assert "this run uses the CPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "cublas", "refused"),
    [
        ("10.0", 120901, "12.9"),
        ("10.3", 130100, "13.1"),
        ("10.0", 130200, None),
        ("10.0", 131100, None),
        ("9.0", 120901, None),
        ("12.0", 120901, None),
    ],
)
def test_a_cublas_that_corrupts_data_is_refused(capability, cublas, refused, monkeypatch):
    monkeypatch.setattr(lib, "cuda_versions", SimpleNamespace(cublas_get_version=lambda: cublas))
    gpu = SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="NVIDIA")
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    if refused:
        with pytest.raises(mf.MeshformerError, match=f"cuBLAS {refused} can.*cublas>=13.2"):
            devices.find_mesh({})
    else:
        assert devices.find_mesh({})[0].size == 1


@pytest.mark.parametrize("kind", ["TPU v4", "TPU v5", "TPU v5 lite", "TPU v6 lite", "TPU7x"])
def test_only_v5e_is_asked_to_fuse_collectives(kind):
    lowered = mock.Mock()
    options.compiled(lowered, "tpu", False, 4, kind)
    (asked,) = lowered.compile.call_args.args
    assert "xla_enable_async_all_gather" in asked
    assert any("fusion" in name or "overlap" in name for name in asked) == (kind == "TPU v5 lite")


@dataclass(frozen=True)
class Tpu:
    id: int
    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip: int = 0
    process_index: int = 0
    platform: str = "tpu"
    device_kind: str = "TPU v6 lite"


@pytest.mark.parametrize(
    ("slices", "shape", "expected"),
    [
        (1, (2, 2), [[0, 0], [0, 0]]),
        (2, (4, 2), [[0, 0], [0, 0], [1, 1], [1, 1]]),
        (4, (2, 8), [[0] * 4 + [1] * 4, [2] * 4 + [3] * 4]),
        (3, (2, 6), [[0, 0, 1, 1, 2, 2]] * 2),
    ],
)
def test_the_first_axes_span_the_slices(slices, shape, expected):
    tpus = [Tpu(n, n // 4, (n % 2, n // 2 % 2, 0)) for n in range(4 * slices)]
    grid = devices.device_grid(shape, tpus)
    assert [[tpu.slice_index for tpu in row] for row in grid] == expected
    assert set(grid.flat) == set(tpus)


@pytest.mark.parametrize("is_own", [True, False])
def test_the_cache_recovers_from_a_writer_that_was_killed(is_own, tmp_path, monkeypatch):
    folder = tmp_path / ("xla" if is_own else "the user's")
    cache = lru_cache.LRUCache(str(folder), max_size=100)
    cache.put("whole", b"program")
    (folder / "killed-cache").write_bytes(b"prog")
    settings = SimpleNamespace(
        jax_compilation_cache_dir=str(folder), jax_compilation_cache_max_size=100
    )
    monkeypatch.setattr(compilation_cache, "jax", SimpleNamespace(config=settings))
    monkeypatch.setattr(compilation_cache, "user_cache", lambda: tmp_path)
    compilation_cache.turn_on()
    cache.put("later", b"another")
    assert (cache.get("whole"), cache.get("later")) == (b"program", b"another")
    assert ("killed-cache" in os.listdir(folder)) != is_own


@pytest.mark.parametrize(
    ("listed", "visible"), [("1,0", ["1", "0"]), ("0,", ["0"]), ("0,-1,1", ["0"])]
)
def test_the_list_of_visible_gpus_is_read_as_cuda_reads_it(container, monkeypatch, listed, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert accelerators.visible_gpus() == visible


def test_a_users_flag_replaces_only_the_option_of_that_very_name(monkeypatch):
    name, lowered = "xla_tpu_enable_async_collective_fusion", mock.Mock()
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--{name}_multiple_steps=false")
    options.compiled(lowered, "tpu", False, 4, "TPU v5 lite")
    (given,) = lowered.compile.call_args.args
    assert name in given and f"{name}_multiple_steps" not in given
