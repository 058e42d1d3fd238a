"""Settings that suit a process of our own, and that a library must not make for its caller."""

import ctypes
import gc
import os
import platform
import signal

M_MMAP_THRESHOLD = -3


def take_over_process(*, holds_shards: bool) -> None:
    """Set up the garbage collector, signals, threads and heap for one short command."""
    gc.disable()  # importing torch and transformers would set it off for a second, to no end
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up too
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or TensorFlow announces it, in an export
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning takes a core from our threads
    if holds_shards and platform.libc_ver()[0] == "glibc":
        # Left to itself, glibc moves activations to the heap, where gaps can add hundreds of MB.
        # Without shards there is room for those, and fresh pages would slow a long run by a third.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**18)
