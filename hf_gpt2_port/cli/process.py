"""Settings that suit a process of our own, and that a library must not make for its caller."""

import gc
import os
import signal


def take_over_process() -> None:
    """Set up the garbage collector, signals and threads for one short command."""
    gc.disable()  # importing torch and transformers would set it off for a second, to no end
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it tidies up too
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or TensorFlow announces it, in an export
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # spinning takes a core from our threads
