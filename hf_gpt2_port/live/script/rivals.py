"""Find signs, in code that did not run here, that training could have used another head count.

We stop at the first model that fits, on a machine that may not be the one that trained it. So the
code that we did not reach is read. That can only lead to a question, and never to a model.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hf_gpt2_port.live.script.names import is_head_count, may_be_head_count
from hf_gpt2_port.live.script.own_code import spans
from hf_gpt2_port.live.script.statements import file_of, is_main_guard
from hf_gpt2_port.live.script.watching import Site

WHICH_DEVICE = re.compile(r"cuda|gpu|mps|device", re.IGNORECASE)
REST_OF_MACHINE = re.compile(
    r"environ|getenv|argv|platform|colab|kaggle|exists|is_?file|memory|mem_get|cpu_count"
    r"|device_(count|name|cap|prop)",
    re.IGNORECASE,
)
DRAWING = re.compile(r"suggest_|choice|random|randint")
LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Rivals:
    """The user's code, and the model that was found in it."""

    trees: dict[str, ast.Module]
    n_head: int
    width: int

    def by_machine(self, *, is_device_known: bool) -> Iterator[str]:
        """Yield each place where the head count depends on the machine or its environment."""

        def depends(node: ast.AST) -> bool:
            test = ast.unparse(node.test) if isinstance(node, ast.If | ast.IfExp) else ""
            is_device = WHICH_DEVICE.search(test) and not is_device_known
            return bool(is_device or REST_OF_MACHINE.search(test))

        for file, tree in self.trees.items():
            for node in ast.walk(tree):
                is_branch = isinstance(node, ast.If) and depends(node) and self._sets_rival(node)
                is_choice = any(
                    self._has_rival(name, choice)
                    for name, value in _bindings(node)
                    for choice in filter(depends, ast.walk(value))
                )
                place = f"{file}, line {getattr(node, 'lineno', 0)}"
                if is_branch or is_choice:
                    yield f"{place} may choose another head count on another machine"
                elif any(
                    is_head_count(n) and DRAWING.search(ast.unparse(v)) for n, v in _bindings(node)
                ):
                    yield f"{place} draws the head count from several"
                elif name := _unset_variable(node):
                    yield f"{place} reads the environment variable {name}, which is not set"

    def by_later_models(self, name: str, built_at: list[Site], now: list[Site]) -> Iterator[str]:
        """Yield each place that goes on to build the class `name` again, with another count."""
        for site in built_at:
            loops = (n for n in ast.walk(self.trees[site.file]) if isinstance(n, LOOPS))
            if any(spans(loop, site.line) for loop in loops):
                yield f"{site} builds the model in a loop, so there may be several"
        builders = {name, *(site.function for site in built_at)} - {"main"}
        first = {
            ast.unparse(node)
            for site in built_at
            for node in ast.walk(self.trees[site.file])
            if isinstance(node, ast.Call) and spans(node, site.line)
        }
        for file, call in (later for site in now for later in self._later_calls(site)):
            if ast.unparse(call).endswith(".train()"):  # a module's own, which only sets its mode
                continue
            is_repeated = ast.unparse(call) in first
            if _last_word(call.func) in builders and self._may_differ(file, call, is_repeated):
                yield f"{file}, line {call.lineno} builds a later model, which may have other heads"

    def by_main_guard(self, file: str) -> Iterator[str]:
        """Yield a main guard that changes the count, in a file that training may have imported."""
        for node in filter(is_main_guard, self.trees[file].body if file in self.trees else ()):
            changes = (n for n in ast.walk(node) if isinstance(n, ast.Assign | ast.AugAssign))
            if any(is_head_count(name) for change in changes for name, _ in _bindings(change)):
                yield f"{file}, line {node.lineno} sets the count only if the file is run"

    def is_under_main_guard(self, site: Site) -> bool:
        """Tell whether a line runs only if its file is run itself."""
        return any(spans(n, site.line) for n in self.trees[site.file].body if is_main_guard(n))

    def _whole_file(self, name: str) -> dict[str, ast.Module]:
        """Return a file's tree, or those of all the cells of a notebook."""
        return {k: tree for k, tree in self.trees.items() if file_of(k) == file_of(name)}

    def _later_calls(self, site: Site) -> Iterator[tuple[str, ast.Call]]:
        """Yield the calls below a running line: in its function, or in the rest of its file."""
        parts = self._whole_file(site.file)
        functions = [
            node
            for node in ast.walk(parts[site.file])
            if isinstance(node, ast.FunctionDef) and spans(node, site.line)
        ]
        scopes: dict[str, ast.AST] = {site.file: functions[-1]} if functions else dict(parts)
        for file in list(scopes)[list(scopes).index(site.file) :]:
            for node in ast.walk(scopes[file]):
                if isinstance(node, ast.Call) and (file != site.file or node.lineno > site.line):
                    yield file, node

    def _sets_rival(self, branch: ast.If) -> bool:
        for node in ast.walk(branch):
            is_assignment = isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
            for name, value in _bindings(node):
                is_plain = is_assignment and isinstance(value, ast.Constant)
                is_computed = is_assignment and not is_plain and is_head_count(name)
                # `self.n_head = n_head` only passes the count on.
                if is_computed and not any(is_head_count(ast.unparse(n)) for n in ast.walk(value)):
                    return True
                if (is_plain or is_head_count(name)) and self._has_rival(name, value):
                    return True
        return False

    def _may_differ(self, file: str, call: ast.Call, is_repeated: bool) -> bool:
        """Tell whether another count is written anywhere that a later call could take it from.

        Scripts often repeat the very same call, to load their best checkpoint. Then only a change
        in that file counts, and not a default in another.
        """
        if any(self._numbers(each) for each in call.args if isinstance(each, ast.Constant)):
            return True
        used = {each.id for each in call.args if isinstance(each, ast.Name)}
        trees = self._whole_file(file) if is_repeated else self.trees
        nodes = (node for tree in trees.values() for node in ast.walk(tree))
        return any(
            self._has_rival(name, value)
            for node in nodes
            for name, value in _bindings(node)
            if is_head_count(name) or (name in used and isinstance(value, ast.Constant))
        )

    def _has_rival(self, name: str, value: ast.AST) -> bool:
        numbers = self._numbers(value)
        return bool(numbers if is_head_count(name) else may_be_head_count(name) and numbers - {1})

    def _numbers(self, value: ast.AST) -> set[int]:
        """Return the other head counts that are written in an expression."""
        written = (node.value for node in ast.walk(value) if isinstance(node, ast.Constant))
        counts = {number for number in written if type(number) is int and number > 0}
        return {number for number in counts if self.width % number == 0} - {self.n_head}


def states_head_count(expression: str, n_head: int) -> bool:
    """Tell whether an expression spells out this head count, as `GPT(n_head=4)` does."""
    found = (each for node in ast.walk(ast.parse(expression)) for each in _bindings(node))
    return any(is_head_count(name) and ast.unparse(value) == str(n_head) for name, value in found)


def _bindings(node: ast.AST) -> Iterable[tuple[str, ast.AST]]:
    """List the names that one node gives values to, with those values."""
    match node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return zip(map(_last_word, targets), values, strict=False)
        case ast.Assign(targets, value):
            parts = (part for t in targets for part in getattr(t, "elts", [t]))
            return [(_last_word(part), value) for part in parts]
        case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
            return [(_last_word(target), value)]
        case ast.For(target, value):
            return [(_last_word(target), value)]
        case ast.arguments(args=parameters, defaults=defaults):
            return zip(
                (each.arg for each in reversed(parameters)), reversed(defaults), strict=False
            )
        case ast.keyword(str(name), value):
            return [(name, value)]
        case ast.Dict(keys, values):
            return [(_last_word(k), v) for k, v in zip(keys, values, strict=True) if k]
    return ()


def _last_word(target: ast.AST) -> str:
    return "".join(re.findall(r"\w+", ast.unparse(target))[-1:])


def _unset_variable(node: ast.AST) -> str | None:
    """Return the name in a call such as `os.getenv("N_HEAD", 4)`, if that variable is not set."""
    match node:
        case ast.Call(function, [ast.Constant(str(name)), *_]) if name not in os.environ:
            is_lookup = ast.unparse(function).endswith(("getenv", "environ.get"))
            return name if is_lookup and "head" in name.lower() else None
    return None
