"""Our reader against TensorFlow's own, on bundles that TensorFlow writes."""

import itertools

import numpy as np
import pytest
import torch

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.tf_bundle import read_bundle

pytestmark = pytest.mark.xdist_group("tensorflow")


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def save(tf, prefix, tensors, slices=None):
    names, values = zip(*tensors, strict=True)
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=names,
        shape_and_slices=slices or [""] * len(names),
        tensors=list(values),
    )


def assert_same_as_tensorflow(tf, prefix):
    ours = read_bundle(prefix.with_suffix(".index"), SourceFiles(prefix.parent))
    ours.verify_checksums()
    theirs = tf.train.load_checkpoint(str(prefix))
    dtypes = theirs.get_variable_to_dtype_map()
    assert ours.tree.keys() == dtypes.keys()
    for name, tensor in ours.tree.items():
        if dtypes[name] == tf.string:
            assert tensor is None
            continue
        wanted = np.asarray(theirs.get_tensor(name))
        assert (tensor.shape, str(tensor.dtype)) == (wanted.shape, f"torch.{dtypes[name].name}")
        assert tensor.owned().reshape(-1).view(torch.uint8).numpy().tobytes() == wanted.tobytes()


def test_every_dtype_and_rank(tf, tmp_path):
    random = np.random.default_rng(0)
    tensors = [
        (f"{dtype}/ü{len(shape)}", tf.cast(100 * random.random(shape), dtype))
        for dtype in (
            "float32",
            "float64",
            "float16",
            "bfloat16",
            "int8",
            "uint8",
            "int16",
            "int32",
            "int64",
            "bool",
        )
        for shape in ((), (3,), (5, 7), (1, 200, 3))
    ]
    save(
        tf,
        tmp_path / "m",
        [*tensors, ("text", tf.constant(["a", "bc"])), ("nothing", tf.zeros((0, 3)))],
    )
    assert_same_as_tensorflow(tf, tmp_path / "m")


def test_an_index_of_several_blocks_and_merged_shards(tf, tmp_path):
    for shard in range(3):
        save(
            tf,
            tmp_path / f"part{shard}",
            [(f"{n:05d}/{'x' * 100}{shard}", np.float32([n, shard])) for n in range(2000)],
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / f"part{n}") for n in range(3)],
        destination_prefix=str(tmp_path / "m"),
        delete_old_dirs=False,
    )
    assert (tmp_path / "m.index").stat().st_size > 2**18
    assert_same_as_tensorflow(tf, tmp_path / "m")


def test_slices_at_every_length_of_the_offset_code(tf, tmp_path):
    cuts = [0, 63, 64, 8191, 8192, 50257, 2**20 - 1, 2**20, 2**20 + 5]
    whole = np.random.default_rng(0).random((cuts[-1], 2), np.float32)
    spans = list(itertools.pairwise(cuts))
    specs = [f"{cuts[-1]} 2 {start},{stop - start}:-" for start, stop in spans]
    save(tf, tmp_path / "m", [("wte", whole[start:stop]) for start, stop in spans], specs)
    assert_same_as_tensorflow(tf, tmp_path / "m")
