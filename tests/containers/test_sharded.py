"""A sharded run is put together from exactly its own ranks."""

import pickle
import shutil
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_gpt2_port
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.tiles import Tile, assembled, covers
from hf_gpt2_port.plumbing import limits
from tests.support.cases import CASES, contents, for_cases, opened, refusal
from tests.support.models import TORCH_FILES, bare_state, saved

ZERO, FSDP = CASES["deepspeed-zero3"], CASES["fsdp-dcp"]
OPTIMIZER = "global_step1/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
SPANS = st.tuples(st.integers(0, 2), st.integers(1, 3))


def save_distributed(state, folder):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save(state, checkpoint_id=folder)
    return folder


@settings(derandomize=True, deadline=None, max_examples=500, database=None)
@given(st.lists(st.tuples(SPANS, SPANS), min_size=1, max_size=3))
def test_tiles_cover_a_shape_when_each_entry_is_in_exactly_one(boxes):
    values, counts, tiles = torch.rand(5, 5), torch.zeros(5, 5), []
    for (top, rows), (left, columns) in boxes:
        counts[top : top + rows, left : left + columns] += 1
        part = values[top : top + rows, left : left + columns]
        tiles.append(Tile((top, left), LazyTensor.of(part)))
    is_exact = bool((counts[:3, :2] == 1).all()) and counts.sum() == 6
    assert covers((3, 2), tiles) == is_exact
    if is_exact:
        whole = assembled((3, 2), values.dtype, tiles)
        assert torch.equal(torch.cat(list(whole.slabs())), values[:3, :2])
        assert torch.equal(whole.narrowed(0, 1, 2).narrowed(-1, 1, 1).load(), values[1:3, 1:2])


@for_cases(*TORCH_FILES)
def test_any_layout_inside_a_distributed_checkpoint(case, tmp_path):
    state, options = bare_state(case.name)
    options.setdefault("activation", case.facts["activation"])
    tree = {"model": state, "optimizer": {"state": state}, "step": 7}
    case.assert_loads_from(save_distributed(tree, tmp_path / "step-7"), **options)


@for_cases("fsdp-dcp", "deepspeed-zero2", "deepspeed-zero3", "megatron-core-b", "keras-hub-sharded")
def test_any_file_of_the_ranks_stands_for_the_whole(case):
    parts = [p for p in case.folder.rglob("*") if p.suffix in (".distcp", ".pt", ".h5", "")]
    assert len(parts) > 2
    for path in parts:
        case.assert_loads_from(path)


@for_cases("fsdp-dcp", "deepspeed-zero3")
def test_the_latest_of_trainers_checkpoints_wins(case, tmp_path):
    other = ZERO if case is FSDP else FSDP
    shutil.copytree(other.source, tmp_path / "checkpoint-900")
    shutil.copytree(case.source, tmp_path / "checkpoint-1000")
    save_distributed(
        {"optimizer": {"a.b": torch.ones(2)}}, tmp_path / "checkpoint-1000/optimizer_0"
    )
    case.assert_loads_from(tmp_path)


def test_deepspeeds_pointer_picks_the_step(tmp_path):
    source = ZERO.copy(tmp_path / "in")
    (source / "global_step1").rename(source / "best")
    shutil.copytree(CASES["deepspeed-zero2"].source / "global_step1", source / "global_step9")
    (source / "latest").write_text("best")
    ZERO.assert_loads_from(source)


def test_of_stage_2_only_the_weights_are_downloaded(hub):
    case = CASES["deepspeed-zero2"]
    hub.put("account/stage-2", contents(case.source))
    case.assert_loads_from("hf:account/stage-2")
    assert not any("optim_states" in path for _, path, _ in hub.requests)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_rank_of_another_run(rank, tmp_path, out):
    source = ZERO.copy(tmp_path / "zero")
    shutil.copy(
        CASES["deepspeed-zero3-frozen"].source / OPTIMIZER.format(rank), source / "global_step1"
    )
    assert f"rank_{rank}_mp_rank_00_optim_states.pt is damaged or" in refusal(source, out)

    source = FSDP.copy(tmp_path / "fsdp")
    name = f"__{rank}_0.distcp"
    shutil.copy(CASES["fsdp-app-state"].source / "step-7" / name, source / "pytorch_model_fsdp_0")
    assert f"{name} is damaged or is from another save" in refusal(source, out)


def test_a_zero_rank_of_another_step(tmp_path, out):
    source = ZERO.copy(tmp_path / "in")
    flat = torch.ones(6888)
    for rank in (0, 1):
        inner = {"state": {0: {"step": torch.tensor(float(rank))}}}
        tree = {"optimizer_state_dict": {"fp32_flat_groups": [flat], "optimizer_state_dict": inner}}
        saved(tree, source / OPTIMIZER.format(rank))
    assert "step is not that of the other ranks" in refusal(source, out)


def test_deepspeeds_other_kinds_of_parallelism_are_refused_by_name(tmp_path, out):
    tree = {"module": bare_state("mingpt")[0], "dp_world_size": 1, "mp_world_size": 2}
    assert "tensor or pipeline" in refusal(saved(tree, tmp_path / "w.pt"), out)


def test_too_many_ranks_are_refused_before_any_is_opened(tmp_path, out):
    count = limits.SLICES + 1
    tree = {"module": {"a.b": torch.ones(0)}, "dp_world_size": count, "mp_world_size": 1}
    assert f"{count:,} ranks, past the limit" in refusal(saved(tree, tmp_path / "w.pt"), out)


def without_a_chunk(metadata, entry):
    entry.chunks.pop()


def with_an_overlap(metadata, entry):
    entry.size = torch.Size([entry.size[0] - 1, entry.size[1]])


def with_an_absurd_size(metadata, entry):
    entry.size = entry.chunks[0].sizes = torch.Size([2**30, 2**30])


def with_a_file_elsewhere(metadata, entry):
    next(iter(metadata.storage_data.values())).relative_path = "../config.json"


def with_shared_bytes(metadata, entry):
    list(metadata.storage_data.values())[1].offset = 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (without_a_chunk, "wte.weight leave a gap"),
        (with_an_overlap, "wte.weight leave a gap or overlap"),
        (with_an_absurd_size, "larger than its bytes"),
        (with_a_file_elsewhere, "not a rank's"),
        (with_shared_bytes, "do not follow each other"),
    ],
)
def test_metadata_that_does_not_describe_its_chunks(change, said, tmp_path, out):
    source = FSDP.copy(tmp_path / "in")
    path = source / "pytorch_model_fsdp_0" / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    change(metadata, metadata.state_dict_metadata["model.transformer.wte.weight"])
    path.write_bytes(pickle.dumps(metadata))
    assert said in refusal(source, out)


def test_megatrons_settings_in_a_file_of_their_own(tmp_path):
    """Until 2026 they were in common.pt."""
    case = CASES["megatron-core"]
    state = {key: tensor.load() for key, tensor in opened(case, tmp_path).tensors.items()}
    folder = save_distributed(state, tmp_path / "run" / "iter_0000010")
    saved({"args": {"num_attention_heads": 2}, "checkpoint_version": 3.0}, folder / "common.pt")
    assert hf_gpt2_port.inspect(folder.parent).model["n_head"] == 2
    case.assert_loads_from(folder.parent)

    common = saved(
        torch.load(folder / "common.pt") | {"rng": [torch.ones(64)]}, folder / "common.pt"
    )
    common.write_bytes(common.read_bytes().replace(b"\0\0\x80\x3f" * 64, bytes(256)))
    assert "common.pt is damaged" in refusal(folder.parent, tmp_path / "out")


def test_ranks_that_saved_by_themselves(tmp_path, out):
    state, options = bare_state("mingpt")
    folder = save_distributed({"model": state}, tmp_path / "step-7")
    (folder / ".metadata").rename(folder / "__0.metadata")
    CASES["mingpt"].assert_loads_from(folder, **options)
    shutil.copy(folder / "__0.metadata", folder / "__1.metadata")
    assert "use_collectives=False" in refusal(folder, out)
