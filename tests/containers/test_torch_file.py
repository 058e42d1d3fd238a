import os
import pickle
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import CheckpointError
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import Stream, read_pickle
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.model.tensors import same_bits
from tests.support.cases import CASES, refusal
from tests.support.models import IDS, Call, bare_state, gpt2, saved


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_and_dtypes_read_as_torch_reads_them(is_zip, tmp_path):
    base = torch.randn(6, 8)
    tagged = torch.nn.Parameter(base.clone())
    tagged.note = "a parameter with state"
    tensors = {
        "a.whole": base,
        "a.transposed": base.T,
        "a.window": base[2:5, 1::3],
        "a.scalar": base[3, 3],
        "a.empty": base[:0],
        "a.parameter": torch.nn.Parameter(base),
        "a.tagged": tagged,
        **{
            f"a.{dtype}": base.to(dtype)
            for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.bool)
        },
    }
    path = saved(tensors, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    ours = open_weights(path, SourceFiles(tmp_path)).tensors
    assert ours.keys() == tensors.keys()
    assert all(
        ours[k].dtype == t.dtype and torch.equal(ours[k].load(), t) for k, t in tensors.items()
    )


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_read_as_pickle_reads_them(protocol):
    shared = [1.5, None]
    value = {
        "a": [shared, shared],
        3: (True, (), (1,), (1, 2), (1, 2, 3, 4)),
        "ü": -(2**70),
        "n": {},
    }
    assert read_pickle(Stream("file", pickle.dumps(value, protocol))) == value


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_of_a_checkpoint_runs(is_zip, tmp_path, out):
    state, options = bare_state("mingpt")
    trap = Call(os.mkdir, str(tmp_path / "ran"))

    def save(tree):
        return saved(tree, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)

    CASES["mingpt"].assert_loads_from(save({"model": state, "extra": trap}), **options)
    for tree in (
        trap,
        {"model": trap},
        state | {"transformer.wte.weight": trap},
        Call(os.mkdir, state),
    ):
        message = refusal(save(tree), out, **options)
        assert "mkdir" in message and "not run" in message
    (tmp_path / "w.pt").write_bytes(pickle.dumps(trap))
    assert "not run" in refusal(tmp_path / "w.pt", out)
    assert not (tmp_path / "ran").exists()


def test_nothing_that_a_pickle_names_is_imported():
    assert read_pickle(Stream("file", b"cthis\ns\n.")).name == "this.s"
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"), "limit"),
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "limit"),
        (b"\x80\x02X\xff\xff\xff\xff", "limit"),
        (b"\x80\x02\x82\x01.", "opcode"),
    ],
)
def test_absurd_lengths_are_refused_before_any_allocation(data, said):
    with pytest.raises(CheckpointError, match=said):
        read_pickle(Stream("file", data))


def test_a_key_that_would_take_for_ever_to_hash():
    doubling = b"\x80\x02})" + b"2\x86" * 200 + b"Ns."
    assert list(read_pickle(Stream("file", doubling)).values()) == [None]


def test_cycles_and_endless_sharing_hit_a_limit(tmp_path, out):
    cycle, doubled = {}, {}
    cycle["model"] = cycle
    for _ in range(25):
        doubled = {"a": doubled, "b": doubled}
    for tree in (cycle, doubled):
        assert "limit" in refusal(saved(tree, tmp_path / "w.pt"), out)


def test_a_few_bytes_cannot_stand_for_a_huge_tensor(tmp_path, out):
    state, options = bare_state("mingpt")
    state["transformer.wpe.weight"] = torch.ones(1, 32).expand(2**23, 32)
    assert "transformer.wpe.weight" in refusal(saved(state, tmp_path / "w.pt"), out, **options)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_what_plain_pickle_wrote(protocol, tmp_path, monkeypatch):
    model = gpt2(vocab_size=2048)
    # Tensors are not counted against the limit, and are not read into memory.
    monkeypatch.setattr("hf_gpt2_port.plumbing.limits.PICKLE_BYTES", model.lm_head.weight.nbytes)
    for number, value in enumerate((model, {"model": model.state_dict()})):
        (tmp_path / str(number)).mkdir()
        (tmp_path / str(number) / "model.pkl").write_bytes(pickle.dumps(value, protocol))
        found = hf_gpt2_port.load(tmp_path / str(number), n_head=4)
        assert torch.allclose(found(IDS).logits, model(IDS).logits, atol=1e-6)


def test_a_plain_pickle_cannot_decode_the_same_bytes_again_and_again(tmp_path, out):
    rebuild, (data,) = torch.ones(2**15)._typed_storage().__reduce__()
    (tmp_path / "w.pkl").write_bytes(pickle.dumps([Call(rebuild, data) for _ in range(3)], 2))
    assert "more bytes than the file" in refusal(tmp_path / "w.pkl", out)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing the compiler
def test_a_whole_compiled_module(tmp_path):
    model = gpt2()
    path = saved(torch.compile(model), tmp_path / "w.pt")
    assert torch.allclose(hf_gpt2_port.load(path)(IDS).logits, model(IDS).logits, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_numpy", [True, False])
def test_tensors_from_a_tpu_read_as_torch_reads_them(dtype, is_numpy, tmp_path):
    utils = torch._utils
    rebuild = (
        utils._rebuild_device_tensor_from_numpy
        if is_numpy
        else utils._rebuild_device_tensor_from_cpu_tensor
    )
    values = {
        "a.large": torch.randn(300, 100),
        "a.small": torch.randn(3),
        "a.scalar": torch.ones(()),
    }
    calls = {
        k: Call(rebuild, t.numpy() if is_numpy else t, dtype, "xla:0", False)
        for k, t in values.items()
    }
    ours = open_weights(saved(calls, tmp_path / "w.pt"), SourceFiles(tmp_path)).tensors
    assert all(same_bits(ours[key].load(), t.to(dtype)) for key, t in values.items())


@pytest.mark.filterwarnings("ignore")  # that quantised tensors are deprecated
def test_a_quantised_tensor_beside_the_weights(tmp_path):
    state, options = bare_state("mingpt")
    extra = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    CASES["mingpt"].assert_loads_from(
        saved({"model": state, "q": extra}, tmp_path / "w.pt"), **options
    )


def test_torchscript_is_refused_by_name(tmp_path, out):
    with zipfile.ZipFile(saved({}, tmp_path / "w.pt"), "a") as archive:
        archive.writestr("w/constants.pkl", pickle.dumps(()))
    assert "TorchScript" in refusal(tmp_path / "w.pt", out)


def test_hdf5_never_reads_another_file(tmp_path, out):
    source = CASES["keras-hub"].copy(tmp_path / "in")
    np.ones(32, np.float32).tofile(tmp_path / "private")
    name = "layers/layer_normalization/vars/0"
    with h5py.File(source / "model.weights.h5", "a") as file:
        del file[name]
        file.create_dataset(name, (32,), "f4", external=[(str(tmp_path / "private"), 0, 128)])
    assert "external" in refusal(source, out)
    with h5py.File(source / "model.weights.h5", "a") as file:
        del file[name]
        file[name] = h5py.ExternalLink(str(CASES["keras-hub"].folder / "model.weights.h5"), name)
    with pytest.raises(hf_gpt2_port.CheckpointError, match="Missing"):
        hf_gpt2_port.load(source)
