"""A model that fits the checkpoint, how we came by it, and why its head count may be in doubt."""

from dataclasses import dataclass, field

from torch import nn

from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.rivals import Rivals, states_head_count
from hf_gpt2_port.live.script.watching import ModuleCall, Modules, Site
from hf_gpt2_port.model.checkpoint import Draft


@dataclass(frozen=True)
class Candidate:
    """A model that fits. Of its `modules`, the first that returns logits is read."""

    modules: list[nn.Module]
    how: str  # how far the script was run, for the summary
    call: ModuleCall | None = None
    running: list[Site] = field(default_factory=list)  # during that call
    # What the script was about to train. With an expression, that is not among the `modules`.
    trained: nn.Module | None = None
    doubt: str | None = None

    def doubts(self, draft: Draft, run: Execution, seen: Modules, saved_from: str) -> list[str]:
        """List the reasons why the script may have had another head count when it trained."""
        expression, n_head = run.script.expression, draft.n_head or 0
        if expression and states_head_count(expression, n_head):
            return []
        rivals = Rivals(run.code.trees, n_head, draft.sizes.n_embd)
        doubts = [*run.journal.doubts, *filter(None, [self.doubt]), *run.arguments.doubts(n_head)]
        doubts += rivals.by_machine(is_device_known=run.script.device == saved_from != "cpu")
        if self.trained is not None:
            name, built_at = type(self.trained).__name__, seen.built_at(self.trained)
            doubts += rivals.by_later_models(name, built_at, self.running)
        elif expression:
            doubts += rivals.by_main_guard(run.parts[0].name if run.parts else "")
        elif self.running and rivals.is_under_main_guard(self.running[-1]):
            doubts.append(f"{self.running[0]} tries the model out, and nothing trains it")
        return list(dict.fromkeys(doubts))
