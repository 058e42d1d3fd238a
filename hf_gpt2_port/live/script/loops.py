"""End a loop of the user's that is busy with something other than the model that we look for.

A toy model may train for hours above the real one. An exception would not get us past it: scripts
catch those, and the lines after the loop would be lost. So each loop gets a `break` of its own.
"""

import ast
import builtins
import sys
from collections import Counter
from types import FrameType

from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.own_code import OwnCode

NAME = "__loops__"
ROUNDS = 3


class Loops(ast.NodeTransformer):
    """Adds the `break` to every loop, and decides when it is taken."""

    def __init__(self, code: OwnCode, journal: Journal) -> None:
        self._code, self._journal = code, journal
        self.busy: dict[FrameType, tuple[int, int]] = {}  # a frame's line, and the time, when seen
        self._clock = 0
        self._counted: dict[tuple[FrameType, int], int] = {}
        self._rounds = Counter[tuple[FrameType, int]]()
        setattr(builtins, NAME, self)

    def count_round(self) -> None:
        """Count this round of every running loop as one that brought us no nearer to the model."""
        self._clock += 1
        self.busy |= {frame: (frame.f_lineno, self._clock) for frame in self._code.frames()}

    def start_afresh(self) -> None:
        """Forget the rounds so far. A loop that builds new models may yet build the right one."""
        for table in (self.busy, self._counted, self._rounds):
            table.clear()

    def should_end(self, first: int, last: int) -> bool:
        """Tell the loop on these lines, at the start of a round, whether it has run long enough."""
        frame = sys._getframe(1)
        (line, time), loop = self.busy.get(frame, (0, 0)), (frame, first)
        if not first <= line <= last or self._counted.get(loop) == time:
            return False
        self._counted[loop] = time
        self._rounds[loop] += 1
        if self._rounds[loop] < ROUNDS:
            return False
        del self._rounds[loop]
        place = f"{frame.f_code.co_filename}, line {first}"
        self._journal.skip(f"{place}: the loop was ended after {ROUNDS} rounds")
        return True

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        """Leave alone a forward pass, whose loops go over layers, and what numba is to compile."""
        is_compiled = any("jit" in ast.unparse(each) for each in node.decorator_list)
        return node if node.name == "forward" or is_compiled else self.generic_visit(node)

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        """Put the test at the start of the body. Until a round is counted, it costs no call."""
        self.generic_visit(node)
        test = f"if {NAME}.busy and {NAME}.should_end({node.lineno}, {node.end_lineno}): break"
        (added,) = ast.parse(test).body
        for part in ast.walk(added):
            ast.copy_location(part, node.body[0])
        node.body.insert(0, added)
        return node

    visit_While = visit_For
