"""A bucket on loopback, and a small checkpoint to put in it."""

import uuid

import numpy as np
import pytest

from meshformer.checkpoint import Slice, write_part
from meshformer.io.files import as_path
from tests.buckets import serving

VALUE = np.arange(24, dtype=np.float32).reshape(6, 4)
ROWS = [(slice(0, 3), slice(0, 4)), (slice(3, 6), slice(0, 4))]


def save(store, step, value=VALUE):
    for worker, region in enumerate(ROWS):
        write_part(store.partial_folder(step), worker, [Slice("w", (6, 4), region, value[region])])
    store.commit(step, {"roles": {}}, workers=2)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("s3"), "bucket") as server:
        yield server


@pytest.fixture
def place(server):
    (server.folder / "log").write_text("")
    return as_path(f"s3://bucket/{uuid.uuid4().hex[:8]}")
