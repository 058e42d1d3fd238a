"""Decide how far a file must run for an expression to mean what it does at the file's end."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from hf_gpt2_port.errors import UsageError, some
from hf_gpt2_port.live.script.effects import (
    ANYTHING,
    Effects,
    callee,
    effects_of,
    effects_of_calling,
    imports_in,
    roots,
    running_now,
    with_aliases,
)
from hf_gpt2_port.live.script.statements import Statement

TRAINS = re.compile(r"backward|fit")
SAVES = re.compile(r"save(_\w+)?|dump")
# A call of unknown code may change what it is given. By their names, these do something else.
OTHER_WORK = re.compile(
    r"(\w+_)?(train|main|run|eval|evaluate|test|generate|sample|plot|log|print|show)(_\w+)?"
    r"|to|cuda|cpu|load_state_dict|display|summary"
)
# These run without being named, once their class is used.
IMPLICIT_METHODS = re.compile(r"__\w+__|forward")
MOVE_IT = "Move the model and its settings above that, or into a file of their own."


def needed_statements(
    statements: list[Statement], expression: ast.expr, is_own: Callable[[str], bool]
) -> list[Statement]:
    """Return the statements up to the last that sets or changes anything the expression uses.

    `is_own` tells the user's modules from libraries. Training or saving is never included.
    """
    script = _Script(statements, is_own)
    used, held = script.names_behind(effects_of(expression))
    changes = [script.changed_by(n, used, held) for n in range(len(statements))]
    last = max((n for n, names in enumerate(changes) if names), default=-1)
    dangers = [script.danger(n) for n in range(len(statements))]
    end = next((n for n, danger in enumerate(dangers) if danger), len(statements))
    if end <= last:
        first = next(n for n in range(end, last + 1) if changes[n])
        raise UsageError(
            f"{statements[first].place} sets {some(sorted(changes[first]))}, which --model needs, "
            f"but to get there {statements[end].place} would have to {dangers[end]}.",
            MOVE_IT,
        )
    last = max([last, *(n for n in range(end) if script.may_change(n, held))])
    if not any(dangers):
        _require_no_trial(statements, script.effects, changes)
    return statements[: last + 1]


def _require_no_trial(
    statements: list[Statement], effects: list[Effects], changes: list[set[str]]
) -> None:
    """Refuse a change under the main guard of a file that training may only have imported."""
    outside = {
        n for s, e in zip(statements, effects, strict=True) if not s.is_guarded for n in e.binds
    }
    for statement, names in zip(statements, changes, strict=True):
        if statement.is_guarded and names & outside:
            raise UsageError(
                f"{statement.place} changes {some(sorted(names & outside))} only when the file is "
                "run by itself, and nothing shows whether the model was trained that way.",
                "Move the line above `if __name__ == ...` if it was, and otherwise remove it.",
            )


class _Script:
    """A file's statements, with the functions and methods that each can reach."""

    def __init__(self, statements: list[Statement], is_own: Callable[[str], bool]) -> None:
        self._trees = [statement.tree for statement in statements]
        self.effects = [effects_of(tree) for tree in self._trees]
        self._functions: dict[str, list[Effects]] = defaultdict(list)
        self._methods: dict[str, list[Effects]] = defaultdict(list)
        self._aliases: dict[str, set[str]] = defaultdict(set)
        self._libraries: set[str] = set()
        imports: set[str] = set()
        for tree, effects in zip(self._trees, self.effects, strict=True):
            self._add_definitions(tree)
            for name, others in effects.aliases.items():
                self._aliases[name] |= others
            for module, name, meaning in imports_in(tree):
                self._libraries |= set() if is_own(module) else {name}
                if meaning in imports:  # notebooks import the same thing again
                    effects.binds.discard(name)
                imports.add(meaning)

    def names_behind(self, expression: Effects) -> tuple[set[str], set[str]]:
        """Return the globals that an expression reads, and all those that they were made from."""
        used, held = set(expression.reads), set[str]()
        while not used <= held:
            held |= used
            for effects in reversed(self.effects):
                held |= effects.reads if (effects.binds | effects.changes) & held else set()
            start = Effects(reads=held, attributes=expression.attributes)
            used = used.union(*(function.reads for function in self._reached(start)))
        return used, held - self._libraries

    def changed_by(self, number: int, used: set[str], held: set[str]) -> set[str]:
        """Return the `used` names that a statement binds, and the `held` ones that it changes."""
        everything = self._with_reached(number)
        binds = set[str]().union(*(effects.binds for effects in everything))
        changes = set[str]().union(*(effects.changes for effects in everything))
        changes = changes.union(*map(self._changed_arguments, self.effects[number].calls))
        if ANYTHING in binds:
            return {"any name"}
        return (binds & used) | (with_aliases(changes, self._aliases) & held)

    def may_change(self, number: int, held: set[str]) -> bool:
        """Tell whether a statement patches a library, or makes a call for its effect on `held`."""
        if self.effects[number].changes & self._libraries:
            return True
        for node in running_now(self._trees[number]):
            if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                given = [*call.args, *(keyword.value for keyword in call.keywords)]
                names = {each.id for each in given if isinstance(each, ast.Name)}
                names |= with_aliases(roots(call.func), self._aliases)
                is_other = OTHER_WORK.fullmatch(callee(call)) or roots(call.func) & self._libraries
                if names & held and not is_other:
                    return True
        return False

    def danger(self, number: int) -> str | None:
        """Say what a statement would do that must not happen."""
        names = {callee(call) for effects in self._with_reached(number) for call in effects.calls}
        if any(map(TRAINS.fullmatch, names)):
            return "train"
        return "save a file" if any(map(SAVES.fullmatch, names)) else None

    def _add_definitions(self, tree: ast.stmt) -> None:
        owners = {
            member: node.name
            for node in running_now(tree)
            if isinstance(node, ast.ClassDef)
            for member in node.body
        }
        for node in running_now(tree):
            match node:
                case ast.FunctionDef(name) if node not in owners:
                    self._functions[name].append(effects_of_calling(node))
                case ast.FunctionDef(name) if IMPLICIT_METHODS.fullmatch(name):
                    method = effects_of_calling(node)
                    method.changed_parameters.clear()  # one that fills in its config will again
                    self._functions[owners[node]].append(method)
                case ast.FunctionDef(name) if name != "train":  # too often Module.train
                    self._methods[name].append(effects_of_calling(node))
                case ast.Assign([ast.Name(name)], ast.Lambda() as function):
                    self._functions[name].append(effects_of_calling(function))

    def _with_reached(self, number: int) -> list[Effects]:
        own = self.effects[number]
        return [own, *self._reached(own)] if own.calls else [own]

    def _reached(self, start: Effects) -> list[Effects]:
        found = [start]
        for effects in found:
            functions = (f for name in effects.reads for f in self._functions.get(name, ()))
            methods = (m for name in effects.attributes for m in self._methods.get(name, ()))
            found += [each for each in (*functions, *methods) if not any(each is f for f in found)]
        return found[1:]

    def _changed_arguments(self, call: ast.Call) -> Iterable[str]:
        """Yield the names that a call passes to a function of this file which changes them."""
        for function in self._functions.get(getattr(call.func, "id", ""), ()):
            by_name = ((keyword.arg, keyword.value) for keyword in call.keywords)
            for name, value in (*zip(function.parameters, call.args, strict=False), *by_name):
                yield from roots(value) if name in function.changed_parameters else ()
