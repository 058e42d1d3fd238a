"""Let a script that was written for several processes, as under torchrun, run as the only one."""

import ast
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed
import torch.multiprocessing
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from hf_gpt2_port.live.script.devices import answer
from hf_gpt2_port.live.script.own_code import OwnCode

FROM_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
ANSWERS = {
    **dict.fromkeys(("init_process_group", "destroy_process_group", "barrier"), None),
    **dict.fromkeys(("broadcast", "broadcast_object_list", "all_reduce", "reduce"), None),
    "get_rank": 0,
    "get_world_size": 1,
}
FOR_WORKERS = ("num_workers", "prefetch_factor", "persistent_workers", "multiprocessing_context")


class TorchrunVariables(ast.NodeTransformer):
    """Gives `os.environ["RANK"]` a value. A script that only tests for it still finds none."""

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        """Turn such a look-up into one with a default."""
        match node:
            case ast.Subscript(table, ast.Constant(str(name)), ast.Load()) if name in FROM_TORCHRUN:
                if ast.unparse(table).endswith("environ"):
                    get = ast.Attribute(table, "get", ast.Load())
                    call = ast.Call(get, [node.slice, ast.Constant(FROM_TORCHRUN[name])], [])
                    return ast.copy_location(call, node)
        return self.generic_visit(node)


def run_alone(code: OwnCode) -> None:
    """Do the work of other ranks and of a loader's workers in this process, or not at all."""
    for name, value in ANSWERS.items():
        answer(code, torch.distributed, name, value)
    make_loader, make_sampler = DataLoader.__init__, DistributedSampler.__init__

    @wraps(make_loader)
    def without_workers(loader: Any, *args: Any, **kwargs: Any) -> None:
        make_loader(loader, *args, **{k: v for k, v in kwargs.items() if k not in FOR_WORKERS})

    def with_all_data(sampler: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        make_sampler(sampler, dataset, 1, 0)

    def only_holding(wrapper: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(wrapper)
        wrapper.module = module

    def first_rank(fn: Callable[..., object], args: Any = (), *rest: Any, **options: Any) -> None:
        fn(0, *args)

    parallel = nn.parallel.DistributedDataParallel
    for owner, name, replacement in (
        (DataLoader, "__init__", without_workers),
        (DistributedSampler, "__init__", with_all_data),
        (parallel, "__init__", only_holding),
        (parallel, "forward", lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)),
        (parallel, "train", nn.Module.train),
        (parallel, "require_backward_grad_sync", True),
        (torch.multiprocessing, "spawn", first_rank),
    ):
        setattr(owner, name, replacement)
