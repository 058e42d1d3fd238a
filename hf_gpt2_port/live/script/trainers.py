"""Have Lightning's and transformers' trainers use the CPU, whatever the script asks of them."""

import ast
import builtins
from functools import partial
from typing import Any

NAME = "__on_cpu__"
CLASSES = ("Trainer", "Fabric", "TrainingArguments")
LIGHTNING = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "num_nodes": 1}
# The arguments that are replaced, if the script passes them, by the library of the class.
REPLACED: dict[str, dict[str, Any]] = {
    "lightning": LIGHTNING,
    "pytorch_lightning": LIGHTNING,
    "transformers": {"fp16": False, "bf16": False, "tf32": None, "push_to_hub": False},
}


class Trainers(ast.NodeTransformer):
    """Wraps each call of such a class. Its library shows only when the call is made."""

    def __init__(self) -> None:
        setattr(builtins, NAME, _on_cpu)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """Turn `Trainer(...)` into `__on_cpu__(Trainer)(...)`."""
        self.generic_visit(node)
        if getattr(node.func, "attr", getattr(node.func, "id", "")).endswith(CLASSES):
            node.func = ast.Call(ast.Name(NAME, ast.Load()), [node.func], [])
        return node


def _on_cpu(kind: Any) -> Any:
    library = kind.__module__.partition(".")[0] if isinstance(kind, type) else ""
    return partial(_build, kind, REPLACED[library]) if library in REPLACED else kind


def _build(kind: type, replaced: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    return kind(*args, **{name: replaced.get(name, value) for name, value in kwargs.items()})
