"""A file with several sets of weights, such as a model and its moving average."""

from dataclasses import replace

from hf_gpt2_port.errors import UsageError, some
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.layout import best_fit
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import Draft

NO_PREFIX = "."


class Models:
    """A source's models: the entries of its file, and the prefixes within its state dict."""

    def __init__(self, source: Source, format: Format | None) -> None:
        self.source, self.choice = source, source.options.get("weights")
        fit = best_fit(format.layouts, source.tensors) if format and format.layouts else None
        prefixes = fit.models if fit else () if format else self._around_choice()
        self.prefixes = {p.rstrip("./") or NO_PREFIX: p for p in prefixes}
        names = (self.choice or "", (self.choice or "").removeprefix(f"{source.state.key}."))
        self.prefix = next((self.prefixes[n] for n in names if n in self.prefixes), None)
        self.is_entry_chosen = f"{source.state.key}.".startswith(f"{self.choice}.")

    def chosen(self) -> Source:
        """Return the source with one model in it: the first, until --weights names one."""
        source = self.source
        if self.choice and self.prefix is None and not self.is_entry_chosen:
            raise UsageError(
                f"{source.origin} has no model under {self.choice!r}. Pass --weights one of "
                f"{some(self._keys())}, or leave it out."
            )
        if len(self.prefixes) < 2:
            return source
        wanted = next(iter(self.prefixes.values())) if self.prefix is None else self.prefix
        longest_first = sorted(self.prefixes.values(), key=len, reverse=True)
        tensors = {
            key: source.state.tensors[key]
            for key, name in source.names.items()
            if next(filter(name.startswith, longest_first), wanted) == wanted
        }
        return replace(source, state=replace(source.state, tensors=tensors))

    def questions(self) -> dict[str, str]:
        """Ask which model to take, if nothing says."""
        rivals = self.source.state.rivals
        is_open = any(not self.choice or key.startswith(f"{self.choice}.") for key in rivals)
        if not is_open and (len(self.prefixes) < 2 or self.prefix is not None):
            return {}
        return {
            "--weights": f"{self.source.origin} holds several sets of weights: "
            f"{some(self._keys())}. If each is a whole model, pass --weights with the one to "
            "convert. If one is an adapter or a head of another, merge them with the code that "
            "saved them."
        }

    def accounted_for(self, draft: Draft) -> Draft:
        """Note which model was taken, or ask if nothing says."""
        if questions := self.questions():
            return replace(draft, questions={**questions, **draft.questions})
        if self.choice and len(self._keys()) > 1:
            return draft.noting("dropped", f"by --weights {self.choice}: the other weights")
        return draft

    def _around_choice(self) -> list[str]:
        """With no layout to find models by, set the chosen prefix apart from all other keys."""
        prefix = f"{self.choice}.".removeprefix(f"{self.source.state.key}.")
        is_there = prefix and any(name.startswith(prefix) for name in self.source.renamed)
        return [prefix, ""] if self.choice and is_there else []

    def _keys(self) -> list[str]:
        state = self.source.state
        own = [state.key] if state.key and len(self.prefixes) < 2 else self.prefixes
        return [*own, *state.rivals]
