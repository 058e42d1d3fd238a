"""What a piece of Python reads, binds, changes and calls, as far as its text shows."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# Each of these changes the object that it is called on, or that it is given first.
MUTATORS = {
    *("update", "setdefault", "pop", "popitem", "clear", "append", "extend", "insert", "remove"),
    *("add", "discard", "sort", "reverse", "setattr", "delattr", "__setattr__", "__setitem__"),
}
# After one of these, any global may have another value.
ANYTHING = "*"
REBINDING_ANYTHING = {"exec", "globals"}


@dataclass
class Effects:
    """Of one statement or function, without the functions that it defines or calls."""

    reads: set[str] = field(default_factory=set)
    binds: set[str] = field(default_factory=set)
    # Names whose object, or a part of it, is assigned to or has a mutator called on it.
    changes: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    calls: list[ast.Call] = field(default_factory=list)
    # For a name, those whose object it may be, or be a part of.
    aliases: dict[str, set[str]] = field(default_factory=dict)
    # Of a function: its parameters in order, and those of them that it changes.
    parameters: list[str] = field(default_factory=list)
    changed_parameters: set[str] = field(default_factory=set)


def effects_of(tree: ast.AST) -> Effects:
    """Collect the effects of running a top-level statement, or evaluating an expression."""
    effects = _collected(list(running_now(tree)))
    if isinstance(tree, ast.ClassDef):  # what its body binds are attributes
        effects.binds = {tree.name}
    return effects


def effects_of_calling(function: Function) -> Effects:
    """Collect the effects of a function's body on the globals."""
    nodes = list(ast.walk(function))[1:]
    effects = _collected(nodes)
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    effects.parameters = [node.arg for node in nodes if isinstance(node, ast.arg)]
    local = (effects.binds | set(effects.parameters)) - declared - {ANYTHING}
    changed = with_aliases(effects.changes, effects.aliases)
    effects.changed_parameters = changed.intersection(effects.parameters)
    effects.reads, effects.binds = effects.reads - local, effects.binds - local
    effects.changes, effects.aliases = changed - local, {}
    return effects


def running_now(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, less the bodies of the functions that it defines."""
    yield tree
    later = tree.body if isinstance(tree, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(tree):
        if child not in later:
            yield from running_now(child)


def with_aliases(names: set[str], aliases: dict[str, set[str]]) -> set[str]:
    """Add the names whose objects these may be, or be parts of."""
    more = names.union(*(aliases.get(name, ()) for name in names))
    return names if more == names else with_aliases(more, aliases)


def roots(tree: ast.AST) -> set[str]:
    """Return the names whose objects an expression may be a part of, as `a` is for `a.b[0]`."""
    match tree:
        case ast.Name():
            return {tree.id}
        case ast.Attribute() | ast.Subscript() | ast.Starred():
            return roots(tree.value)
        case ast.Tuple() | ast.List():
            return set().union(*map(roots, tree.elts))
        case ast.Call(func=ast.Name("vars" | "enumerate" | "zip" | "getattr"), args=arguments):
            return set().union(*map(roots, arguments))
        case ast.Call(func=ast.Attribute(value, attribute)) if attribute != "copy":
            return roots(value)
    return set()


def callee(call: ast.Call) -> str:
    """Return the last word of what a call calls."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _collected(nodes: list[ast.AST]) -> Effects:
    effects = Effects()
    inner = {
        name
        for node in nodes
        if isinstance(node, ast.comprehension)
        for name in ast.walk(node.target)
    }
    for node in nodes:
        if node not in inner:
            _add_names(effects, node)
            _add_changes(effects, node)
    return effects


def _add_names(effects: Effects, node: ast.AST) -> None:
    match node:
        case ast.Name(name, ast.Load()):
            effects.reads.add(name)
        case ast.Name(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            effects.binds.add(name)
        case ast.alias(name, other):
            effects.binds.add(other or name.partition(".")[0])
        case ast.Attribute(_, name):
            effects.attributes.add(name)
        case ast.Call():
            effects.calls.append(node)


def _add_changes(effects: Effects, node: ast.AST) -> None:
    match node:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ):
            effects.changes |= roots(node)
        case ast.AugAssign(target):  # in place, for a list or a dict
            effects.changes |= roots(target)
        case ast.Assign([ast.Name() as target], value) | ast.For(target, value):
            for name in roots(target):
                effects.aliases.setdefault(name, set()).update(roots(value))
        case ast.Call(ast.Name(name)) if name in REBINDING_ANYTHING:
            effects.binds.add(ANYTHING)
        case ast.Call(function, arguments) if callee(node) in MUTATORS:
            is_method = isinstance(function, ast.Attribute)
            effects.changes |= roots(function if is_method or not arguments else arguments[0])


def imports_in(tree: ast.stmt) -> Iterator[tuple[str, str, str]]:
    """Yield each import's top module, the name that it binds, and what that name then means."""
    for node in running_now(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = (
                "." * node.level + f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            )
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                meaning = origin + (alias.name if alias.asname else name)
                yield meaning.partition(".")[0], name, f"{meaning} as {name}"
