"""Windows cannot move or delete a mapped file, and a mapping lasts as long as any tensor in it.

Mappings are ended on every system, so that Linux can test it.
"""

import gc
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_gpt2_port.errors import causes

MAPS = Path("/proc/self/maps")


@contextmanager
def letting_go(path: Path) -> Iterator[None]:
    """End the block's mappings of this file, or of the files in this folder.

    The block must leave its tensors to the functions that it calls: its own variables outlive it.
    """
    callers = sys.exception()
    try:
        yield
    except BaseException as error:
        if _may_be_mapped(path):
            for cause in causes(error, callers):
                traceback.clear_frames(cause.__traceback__)
        raise
    finally:
        if _may_be_mapped(path):  # by tensors in a cycle
            gc.collect()


def _may_be_mapped(path: Path) -> bool:
    """Ask the system if it tells, since collecting takes longer than a small conversion."""
    return not MAPS.exists() or os.fsencode(path.resolve()) in MAPS.read_bytes()
