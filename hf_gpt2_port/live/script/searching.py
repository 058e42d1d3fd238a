"""Run a script until it is about to train a module that fits the checkpoint, and read that module.

The script is never stopped by an exception, which it could catch. We read the module while the
script waits in the middle of a call, and then end the process.
"""

import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NoReturn

from torch import Tensor, nn

from hf_gpt2_port.errors import PortError, UsageError
from hf_gpt2_port.live.calls import ways_to_call
from hf_gpt2_port.live.running import Call
from hf_gpt2_port.live.script import building
from hf_gpt2_port.live.script.candidates import Candidate
from hf_gpt2_port.live.script.clock import Clock
from hf_gpt2_port.live.script.devices import WithoutGpu
from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.no_model import no_model, with_failures
from hf_gpt2_port.live.script.script import Known
from hf_gpt2_port.live.script.watching import ModuleCall, Modules, sites
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.tensors import Tensors

# Parameters times ids. A forward pass beyond this takes seconds, and gigabytes if it is trained.
COSTLY = 3 * 10**10
# A library's own training loop cannot be ended early, so after this many calls it is left behind.
MOST_CALLS = 500
MOST_CANDIDATES = 4
FOLDERS = r"(?<= at ).*[/\\]"


@dataclass(frozen=True)
class Found:
    """A model that has been read and proven."""

    draft: Draft
    config: dict[Any, Any]
    how: str
    doubts: list[str]
    defaults: dict[str, Any]  # of the script's arguments that were not passed, by flag


Read = Callable[[nn.Module, Call | None], tuple[Draft, dict[Any, Any]]]


class Search:
    """Looks for the model. `finish` gets the result, and must end the process."""

    def __init__(
        self,
        run: Execution,
        known: Known,
        stored: Tensors,
        read: Read,
        finish: Callable[[Found | BaseException], NoReturn],
    ) -> None:
        self._run, self._script, self._known, self._stored = run, run.script, known, stored
        self._read, self._finish = read, finish
        self._modules = Modules(stored, run.code)
        self._called: dict[int, Candidate] = {}  # but not trained, so perhaps only a demonstration
        self._tried: set[int] = set()
        self._with_other_heads: list[Found] = []
        self._calls: tuple[object, int] = (None, 0)  # in the running statement
        self._is_evaluating = self._is_over = False
        self._clock = Clock(self._script.time_limit, self._on_time_limit)

    def start(self) -> NoReturn:
        """Run the script."""
        # A statement that is left behind stays on the stack.
        sys.setrecursionlimit(10 * sys.getrecursionlimit())
        self._run.is_model_built = lambda: any(
            map(self._modules.fitting_within, self._modules.outermost())
        )
        self._modules.watch(self._on_call, self._on_backward, self._run.loops.start_afresh)
        self._run_the_rest()

    def _run_the_rest(self) -> NoReturn:
        self._modules.depth = 0
        self._run.run_the_rest()
        self._conclude()

    def _on_call(self, call: ModuleCall) -> None:
        fitting = self._modules.fitting_around(call.module)
        if fitting and id(fitting[0]) not in self._tried:
            # To wait for the training would take too long after a costly call.
            is_final = self._modules.is_trained(fitting[0]) or _is_costly(fitting[0], call)
            if is_final or id(fitting[0]) not in self._called:
                running = sites(self._run.code)
                place = next((s for s in running if s.function != "forward"), "its first batch")
                candidate = Candidate(
                    fitting, f"until it called the model at {place}", call, running
                )
                self._called[id(fitting[0])] = candidate
                if is_final:
                    self._stop_at(candidate)
        if call.is_outermost and next(call.module.parameters(), None) is not None:
            self._get_past(call, fitting)

    def _on_backward(self) -> None:
        for candidate in list(self._called.values()):
            model = candidate.modules[0]
            if id(model) not in self._tried and self._modules.is_trained(model):
                self._stop_at(candidate)
        self._run.loops.count_round()

    def _get_past(self, call: ModuleCall, fitting: list[nn.Module]) -> None:
        """Spend little time on a call that is not the one that we wait for."""
        self._run.loops.count_round()
        statement, count = self._calls
        count = count + 1 if statement is self._run.statement else 1
        self._calls = self._run.statement, count
        is_wrapper = not fitting and self._modules.fitting_within(call.module)
        is_slow = count > MOST_CALLS or (_is_costly(call.module, call) and not is_wrapper)
        if is_slow and not self._is_over:
            frames = self._run.code.frames()
            # Leaving a function of the script's own loses the lines after its loop too.
            loses_code = any(
                f.f_code.co_name != "<module>" and "self" not in f.f_locals for f in frames
            )
            what = f"{self._run.code.place()} was left running, as it is busy with another model"
            self._run.journal.skip(what, could_change_settings=loses_code)
            self._run_the_rest()

    def _stop_at(self, candidate: Candidate) -> None:
        """End here, unless the model has other heads than it should, or the expression fails."""
        candidate = replace(candidate, trained=candidate.modules[0])
        self._tried.add(id(candidate.trained))
        with self._reporting():
            if not self._script.expression or self._is_evaluating:
                self._offer(candidate)
            else:
                self._offer_expression(candidate)

    def _conclude(self) -> NoReturn:
        """Take the best that there is, now that the script has ended without training a fit."""
        self._is_over = True
        self._clock.last_round()
        with self._reporting():
            if self._script.expression:
                self._offer_expression(None)
            else:
                for candidate in islice(self._fallbacks(), MOST_CANDIDATES):
                    self._offer(candidate)
            if self._with_other_heads:
                self._finish(self._with_other_heads[0])
            raise no_model(self._run, self._modules, self._known.origin)

    def _fallbacks(self) -> Iterator[Candidate]:
        """Yield the modules that were called, then those built, then those that we can build."""
        ran, doubt = self._run.ending, "the script never called the model"
        was_trained = bool(self._with_other_heads)
        called = [c for c in self._called.values() if id(c.modules[0]) not in self._tried]
        seen = {id(part) for c in self._called.values() for part in c.modules[0].modules()}
        groups = map(self._modules.fitting_within, self._modules.outermost())
        built = [group for group in groups if group and not seen & set(map(id, group))]
        several = "the script builds several models that fit" if len(called + built) > 1 else None
        yield from (replace(candidate, doubt=several) for candidate in reversed(called))
        for group in reversed(built):
            yield Candidate(group, f"{ran}, and took the model that it built", doubt=doubt)
        if was_trained:  # with other heads than the record's, which is for the user to settle
            return
        is_training = any(map(self._modules.is_trained, self._modules.outermost()))
        # A script may change its classes' defaults, in the lines that we did not reach.
        is_library = self._run.only_defines and not is_training
        values = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in self._stored.values())
        known, code = self._known, self._run.code
        with WithoutGpu():
            for module in building.built_from_record(
                known, code, values, allows_defaults=is_library
            ):
                if group := self._modules.fitting_within(module):
                    basis = "the recorded settings" if known.settings else "its defaults"
                    how = f"{ran}, and built {type(module).__name__} from {basis}"
                    yield Candidate(group, how, doubt=doubt)

    def _offer_expression(self, stop: Candidate | None) -> None:
        """Evaluate the expression, where the script is about to train or else at its end."""
        there = stop or Candidate([], self._run.ending)
        errors: list[PortError] = []
        ways = (False, True) if self._known.settings else (False,)
        for prefers_record in ways:
            try:
                module = self._evaluated(prefers_record=prefers_record)
            except UsageError as error:
                errors.append(with_failures(error, self._run.journal))
                continue
            if group := self._modules.fitting_within(module):
                call = there.call
                if call and type(call.module) is type(group[0]):
                    call = replace(call, module=group[0])
                how = f"{there.how}, and evaluated the expression"
                self._offer(replace(there, modules=group, how=how, call=call))
            else:
                errors.append(self._modules.fit(module).error(self._known.origin))
        if len(errors) < len(ways) or self._with_other_heads:
            return
        if not stop or not isinstance(errors[0], UsageError):
            raise errors[0]
        # The expression may need something that the script has yet to make.
        self._run.journal.doubt(f"the script had to go on after it was run {stop.how}")

    def _evaluated(self, *, prefers_record: bool) -> nn.Module:
        self._is_evaluating, self._modules.depth = True, 0
        try:
            with WithoutGpu():
                code = self._run.code
                return building.evaluated(self._script, self._known, code, prefers_record)
        finally:
            self._is_evaluating = False

    def _offer(self, candidate: Candidate) -> None:
        """Read a model, and end with it unless it has another head count than it should."""
        self._run.stand_ins.is_strict = True
        # A new thread is free of the script's autocast, no_grad and default device.
        with self._clock.paused(), self._modules.looking_away(), ThreadPoolExecutor(1) as thread:
            draft, config = thread.submit(self._read_first, candidate).result()
        self._run.stand_ins.is_strict = False
        # This sentence is published with the model, so it names no folder.
        how = f"ran {self._script.file.name} {re.sub(FOLDERS, '', candidate.how)}"
        defaults = {} if self._script.expression else self._run.arguments.defaults
        doubts = candidate.doubts(draft, self._run, self._modules, self._known.saved_from)
        found = Found(draft, config, how, doubts, defaults)
        if self._known.allows(draft.n_head):
            self._finish(found)
        self._with_other_heads.append(found)
        self._run.journal.skip(f"a model that fits but has {draft.n_head} heads was passed over")

    def _read_first(self, candidate: Candidate) -> tuple[Draft, dict[Any, Any]]:
        """Read the first module that can be run. A wrapper for training may return only a loss."""
        errors, seen = [], candidate.call
        for module in candidate.modules:
            given = (seen.args, seen.kwargs) if seen and seen.module is module else ((), {})
            for call in ways_to_call(*given):
                try:
                    return self._read(module, call)
                except UsageError as error:
                    errors.append(error)
        raise errors[0]

    def _on_time_limit(self) -> None:
        self._run.note_time_limit()
        self._conclude()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """End with any error of ours, which must not reach the script's handlers."""
        try:
            yield
        except Exception as error:
            self._finish(error)


def _is_costly(module: nn.Module, call: ModuleCall) -> bool:
    given = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
    ids = given[0].shape[:2].numel() if given else 0
    return ids * sum(weight.numel() for weight in module.parameters()) > COSTLY
