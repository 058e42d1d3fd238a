"""Generated weights as fine-tuners and clusters leave them: an adapter, or a part per rank."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.multiprocessing.spawn import start_processes

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.containers.zero import rank_file
from hf_gpt2_port.formats.megatron import ranks
from hf_gpt2_port.formats.megatron.layouts import LEGACY
from hf_gpt2_port.model.checkpoint import Checkpoint

RANKS = 4
LORA_RANK = 16


def write_adapter(checkpoint: Checkpoint, folder: Path, base: str) -> None:
    """Write a PEFT adapter for all four matrices of each block."""
    factors = {}
    for name, tensor in checkpoint.tensors.items():
        if name.startswith("h.") and len(tensor.shape) == 2:
            layer = f"base_model.model.transformer.{name.removesuffix('.weight')}"
            factors[f"{layer}.lora_A.weight"] = 0.01 * torch.randn(LORA_RANK, tensor.shape[0])
            factors[f"{layer}.lora_B.weight"] = 0.01 * torch.randn(tensor.shape[1], LORA_RANK)
    save_file(factors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": LORA_RANK,
        "lora_alpha": 32,
        "base_model_name_or_path": base,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_fsdp(checkpoint: Checkpoint, folder: Path) -> None:
    """Have torch write a distributed checkpoint, from a process for each rank."""
    start_processes(_save_rank, (checkpoint, folder), RANKS, start_method="fork")


def _save_rank(rank: int, checkpoint: Checkpoint, folder: Path) -> None:
    from torch.distributed.checkpoint.state_dict_saver import save
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    store = (folder / "store").absolute().as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    state = {
        name: distribute_tensor(tensor.load(), mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in checkpoint.tensors.items()
    }
    save({"model": state}, checkpoint_id=folder / "pytorch_model_fsdp_0")


def write_zero3(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the files of ZeRO stage 3, with AdamW's moments, which triple them."""
    step, tensors = folder / "global_step1", checkpoint.tensors
    step.mkdir()
    for rank in range(RANKS):
        model = {
            "module": dict.fromkeys(tensors, torch.empty(0)),
            "param_shapes": [{name: torch.Size(tensor.shape) for name, tensor in tensors.items()}],
            "dp_world_size": RANKS,
            "mp_world_size": 1,
        }
        torch.save(model, step / rank_file(rank, "model"))
        flat = torch.cat([_share(tensor.load().flatten(), rank) for tensor in tensors.values()])
        moments = {"state": {0: {"exp_avg": flat / 10, "exp_avg_sq": flat.square()}}}
        optimizer = {"fp32_flat_groups": [flat], "optimizer_state_dict": moments}
        torch.save({"optimizer_state_dict": optimizer}, step / rank_file(rank, "optim"))


def _share(flat: torch.Tensor, rank: int) -> torch.Tensor:
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % RANKS))
    return padded.view(RANKS, -1)[rank].clone()


def write_megatron(checkpoint: Checkpoint, folder: Path) -> None:
    """Write Megatron-LM's tensor ranks, two unless that would split a head."""
    count = 1 if checkpoint.n_head % 2 else 2
    args = {"num_attention_heads": checkpoint.n_head, "tensor_model_parallel_size": count}
    for rank in range(count):
        state = LEGACY[0].to_native(checkpoint.tensors)
        for name, tensor in state.items():
            is_by_rows = ranks.SPLIT_ROWS.search(name) or ranks.FUSED.search(name)
            if is_by_rows or ranks.SPLIT_COLUMNS.search(name):
                axis = 0 if is_by_rows else 1
                length = tensor.shape[axis] // count
                state[name] = tensor.narrowed(axis, rank * length, length)
        path = folder / "iter_0000001" / f"mp_rank_{rank:02d}" / "model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        save_torch({"model": state, "args": args, "iteration": 1, "checkpoint_version": 3}, path)
