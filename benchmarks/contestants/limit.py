"""One large matrix product on all cores, which shows about how fast this machine can compute."""

from meshformer.compat import tf

SIZE = 2048


def make():
    a, b = tf.random.normal([2, SIZE, SIZE])
    return lambda: float(tf.matmul(a, b)[0, 0])
