"""Run a script's statements as `python FILE` would, but go on after one that fails."""

import ast
import builtins
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from hf_gpt2_port.live.guard.confining import Guard
from hf_gpt2_port.live.script import devices, failures, one_process, surroundings
from hf_gpt2_port.live.script.arguments import Arguments
from hf_gpt2_port.live.script.colab import HostedPaths
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.loops import Loops
from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.live.script.script import Known, Script
from hf_gpt2_port.live.script.shell import Shell
from hf_gpt2_port.live.script.stand_ins import StandIns
from hf_gpt2_port.live.script.statements import Part, by_counts, disorder, is_main_guard, read_parts
from hf_gpt2_port.live.script.trainers import Trainers

WHOLE = "to its end"


class Execution:
    """One run of a script. Making it changes the whole process, so there can be only one."""

    def __init__(self, script: Script, known: Known, guard: Guard, journal: Journal) -> None:
        self.script, self.journal, copy = script, journal, guard.copy
        self.code = code = OwnCode([copy.root, *script.own_folders])
        self.loops, self.stand_ins = Loops(code, self.journal), StandIns(code, self.journal)
        file = copy.own(script.file)
        words = [str(file), *script.arguments]
        self.arguments = Arguments(words, known.given_heads, code, self.journal)
        # Set by whoever knows: input that is asked for once the model is built changes nothing.
        self.is_model_built: Callable[[], bool] = lambda: False
        self.ending = WHOLE
        self.statement: ast.stmt | None = None  # the one that is running
        self.parts = self._parts(file)
        self._pending = iter([(part, node) for part in self.parts for node in part.statements])

        paths = HostedPaths(script.own_folders, copy)
        code.rewriters += [self.loops, paths, one_process.TorchrunVariables(), Trainers()]
        self._shell = Shell(code, self.journal, paths.local, self._run_file)
        self._output = surroundings.without_terminal(self._on_input)
        self.names = self._new_main(file, guard)
        os.chdir(script.folder)
        os.system = lambda command: len(self._shell.system(str(command)))
        surroundings.note_refusals(guard, code, self.journal)
        surroundings.note_files(guard, code, self.journal)
        devices.pretend(script.device, code, self.journal)
        one_process.run_alone(code)
        for part in (code, self.stand_ins, self.arguments):
            part.install()

    def run_the_rest(self) -> None:
        """Run the statements that have not started. One that is running is left where it is."""
        self.code.floor = sys._getframe()
        with devices.WithoutGpu(), torch.inference_mode(False), torch.enable_grad():
            for part, statement in self._pending:
                self.statement = statement
                if part.count is None and self._has_counts and _may_set(statement, self.names):
                    self.journal.doubt(f"{part.name} was never run, by the execution counts")
                try:
                    exec(self.code.compile([statement], part.name), self.names)
                except BaseException as error:
                    if isinstance(error, SystemExit) and not error.code:
                        self.ending = f"until it exited at {self.code.places_of(error)[-1]}"
                        return
                    self.note_failure(error, statement)

    def run_as_imported(self) -> bool:
        """Run all but the blocks under `if __name__ == "__main__"`. Tell whether any are left."""
        guards = (node for part in self.parts for node in part.tree.body if is_main_guard(node))
        guarded = {statement for guard in guards for statement in ast.iter_child_nodes(guard)}
        pending = list(self._pending)
        self._pending = iter([each for each in pending if each[1] not in guarded])
        self.run_the_rest()
        self._pending = iter([each for each in pending if each[1] in guarded])
        return bool(guarded)

    def note_time_limit(self) -> None:
        """Note where the script stands, now that its time is up."""
        place = self.code.place()
        self.ending = f"until the time limit, at {place}"
        what = f"{place} was still running after {self.script.time_limit} seconds"
        self.journal.skip(what, could_change_settings=True)
        self.journal.failures.insert(0, (what, "If it needs longer, raise --time-limit."))

    def note_failure(self, error: BaseException, statement: ast.stmt) -> None:
        """Note that a statement failed, and whether that could have changed a setting."""
        if isinstance(error, EOFError) and "reading a line" in str(error):
            return  # it is in the journal already
        finding, advice = failures.explained(error, self.code, self._output.last_line)
        if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | Path):
            self.journal.missed_paths.append(str(error.filename))
        matters = failures.could_change_settings(statement, error, self.names, self.code)
        self.journal.skip(finding, could_change_settings=matters)
        if matters or isinstance(error, ImportError):
            self.journal.failures.append((finding, advice))

    @property
    def only_defines(self) -> bool:
        """Whether the file ran to its end as a library does: with no failure and no arguments."""
        return self.ending == WHOLE and not self.journal.failures and not self.arguments.parsed

    @property
    def _has_counts(self) -> bool:
        return any(part.count for part in self.parts)

    def _parts(self, file: Path) -> list[Part]:
        parts = read_parts(file, self.journal)
        self.code.trees |= {part.name: part.tree for part in parts}
        if reason := disorder(parts):
            self.journal.doubt(reason)
        self.journal.is_out_of_order = bool(reason) or len({not part.count for part in parts}) > 1
        if self.script.follows_counts:
            self.journal.skip("the cells were run in the order of their execution counts")
            return by_counts(parts)
        return parts

    def _new_main(self, file: Path, guard: Guard) -> dict[str, Any]:
        """Make the module that the script runs as, and let it import its neighbours."""
        nodes = [node for part in self.parts for node in ast.walk(part.tree)]
        modules = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [a.name for node in nodes if isinstance(node, ast.Import) for a in node.names]
        above = self.script.above_package({name.partition(".")[0] for name in modules})
        home, *others = self.script.own_folders
        later = [*others, above, *(folder / "src" for folder in (home, *others))]
        sys.path[:] = [str(file.parent), *sys.path, *(str(guard.copy.twin(f)) for f in later)]
        for name in sys.modules.keys() - sys.stdlib_module_names:  # such as their own tokenizers.py
            if "." not in name and (home / f"{name}.py").is_file():
                del sys.modules[name]
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__, main.__package__ = str(file), ".".join(home.relative_to(above).parts)
        extras: dict[str, Any] = {"display": lambda *values, **options: None}
        # Only where it is used as IPython's: other scripts call it to learn that they are scripts.
        calls = (node.value for node in nodes if isinstance(node, ast.Attribute))
        if any(isinstance(c, ast.Call) and ast.unparse(c) == "get_ipython()" for c in calls):
            extras["get_ipython"] = lambda: self._shell
        vars(builtins).update(extras)
        return vars(main)

    def _run_file(self, path: Path, arguments: list[str], is_interactive: bool) -> None:
        """Carry out %run: a Python file has globals of its own, which the notebook then gets."""
        is_shared = is_interactive or path.suffix == ".ipynb"
        names = self.names if is_shared else {"__name__": "__main__", "__file__": str(path)}
        outer, sys.argv = sys.argv, [str(path), *arguments]
        try:
            for part in read_parts(path.absolute(), self.journal):
                self.code.trees[part.name] = part.tree
                exec(self.code.compile(part.tree.body, part.name), names)
        finally:
            sys.argv = outer
            self.names |= {key: value for key, value in names.items() if key[:2] != "__"}

    def _on_input(self) -> None:
        what = f"{self.code.place()} waits for input, and got none"
        matters = not self.is_model_built()
        self.journal.skip(what, could_change_settings=matters)
        if matters:
            self.journal.failures.append((what, "Write the answer into the script."))
        self.loops.count_round()


def _may_set(statement: ast.stmt, names: dict[str, Any]) -> bool:
    """Tell whether a statement does more than import, show something or call the shell."""
    if isinstance(statement, ast.Import | ast.Pass):
        return False
    if isinstance(statement, ast.ImportFrom):
        return statement.names[0].name == "*"
    if re.match(
        r"get_ipython\(\)\.(system\(|run_line_magic\('(pip|matplotlib))", ast.unparse(statement)
    ):
        return False
    return not (isinstance(statement, ast.Expr) and failures.only_shows(statement, names))
