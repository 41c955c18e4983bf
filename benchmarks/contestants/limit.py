"""One large matrix product on all cores, which shows about how fast this machine can compute."""

from benchmarks.workloads import PRODUCT_SIZE
from meshformer.compat import tf


def make():
    a, b = tf.random.normal([2, PRODUCT_SIZE, PRODUCT_SIZE])
    return lambda: float(tf.matmul(a, b)[0, 0])
