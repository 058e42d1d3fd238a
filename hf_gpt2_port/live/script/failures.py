"""Say why a statement of the script failed, what to do about it, and whether it could matter."""

import ast
import re
from typing import Any

from hf_gpt2_port.errors import causes, first_line, is_out_of_memory
from hf_gpt2_port.live.guard.audit import NoNetworkError, NoProgramsError
from hf_gpt2_port.live.script.arguments import BadArguments
from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.live.script.stand_ins import StandIn

PASS_ARGUMENTS = "Put the script's own arguments at the end of the command, after --."
OFFLINE = re.compile(r"offline|couldn't (connect|reach)|outgoing traffic", re.IGNORECASE)
SHOWING = {
    "print",
    "display",
    "len",
    "type",
    "repr",
    "str",
    "sum",
    "list",
    "range",
    "round",
    "help",
}
PLOTTING = ("matplotlib", "seaborn", "plotly", "IPython", "pprint")


def explained(error: BaseException, code: OwnCode, last_printed: str) -> tuple[str, str]:
    """Describe an error with its file and line, and return the next step too."""
    chain, place = list(causes(error)), ["the script", *code.places_of(error)][-1]
    described = ": ".join(filter(None, [place, type(error).__name__, first_line(error, 300)]))
    if any(map(is_out_of_memory, chain)):
        return f"{place} ran out of memory", "Pass the script a smaller batch or less data."
    if isinstance(error, BadArguments):
        return f"{place}: {error}", PASS_ARGUMENTS
    if isinstance(error, SystemExit):
        said = first_line(error) if isinstance(error.code, str) else last_printed
        return f"{place}: SystemExit" + (f" ({said.rstrip('.')})" if said else ""), PASS_ARGUMENTS
    if any(isinstance(e, NoNetworkError) or OFFLINE.search(str(e)) for e in chain):
        return f"{place} needs the network", "Pass --allow-network to let it download."
    if any(isinstance(e, NoProgramsError) for e in chain):
        return (
            f"{place} starts another program or a worker process, which it may not do here",
            "Have the script skip that step, or name the model's class with FILE:EXPRESSION.",
        )
    if isinstance(error, ModuleNotFoundError):
        return f"{place} needs {error.name}, which is not installed", "Install it beside this tool."
    if isinstance(error, FileNotFoundError):
        return described.rstrip("."), "Put that file where the script looks for it."
    return described.rstrip(
        "."
    ), "Correct that line, or name the model's class with FILE:EXPRESSION."


def could_change_settings(
    statement: ast.stmt, error: BaseException, names: dict[str, Any], code: OwnCode
) -> bool:
    """Tell whether a failed statement could have changed a setting, had it gone through.

    Only a few kinds are known not to: one that shows something, checks something, or imports names
    from a library, which are then missed wherever they are used.
    """
    if len(code.places_of(error)) > 1:
        return True
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return not isinstance(error, ImportError) or statement.names[0].name == "*"
    if not isinstance(statement, ast.Expr | ast.Assert | ast.Raise):
        return True
    return not only_shows(statement, names, is_outermost=not isinstance(statement, ast.Raise))


def only_shows(node: ast.AST, names: dict[str, Any], *, is_outermost: bool = True) -> bool:
    """Tell whether an expression only prints or plots. What it shows may come from any method."""
    if isinstance(node, ast.NamedExpr):
        return False
    if isinstance(node, ast.Call):
        root = node.func
        while isinstance(root, ast.Attribute | ast.Call):
            root = root.value if isinstance(root, ast.Attribute) else root.func
        name = getattr(root, "id", "")
        value = names.get(name)
        is_own_function = isinstance(node.func, ast.Name) and name in names
        is_plot = isinstance(value, StandIn) or getattr(value, "__name__", "").startswith(PLOTTING)
        is_check = ast.unparse(node.func).endswith("is_available")
        if not (is_plot or is_check or name in SHOWING) and (is_outermost or is_own_function):
            return False
        is_outermost = False
    children = ast.iter_child_nodes(node)
    return all(only_shows(child, names, is_outermost=is_outermost) for child in children)
