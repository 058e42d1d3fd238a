"""What a module computes and stock GPT-2 cannot, with the place where it was seen."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.live.blame import described
from hf_gpt2_port.plumbing import host

NO_FOLD = "No weights make stock GPT-2 compute that. Keep using the model with its own code."
A_BUG = (
    "A language model that is not causal has seen the answers in training, so its loss means "
    "little. That is a bug in the model: correct it, and train again."
)


class NotGpt2Error(CheckpointError):
    """A refusal of some features, each with the submodule where it was first seen."""

    def __init__(self, places: dict[str, str], advice: str = NO_FOLD) -> None:
        lines = [f"{seen}, in {place}" if place else seen for seen, place in places.items()]
        headline = "The module does not compute what GPT-2 does. It has:"
        super().__init__("\n  - ".join([headline, *lines]), advice)
        self.places, self.advice = places, advice


def seen(feature: str, place: str = "", advice: str = NO_FOLD) -> NotGpt2Error:
    """Make the refusal of one feature."""
    return NotGpt2Error({feature: place}, advice)


class Refusals:
    """Gathers the refusals of independent checks, so that the user hears of them all."""

    def __init__(self) -> None:
        self._errors: list[NotGpt2Error] = []

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Keep a refusal that the block raises, and go on."""
        try:
            yield
        except NotGpt2Error as error:
            self._errors.append(error)

    def raise_any(self) -> None:
        """Raise them as one, with the first one's advice."""
        places: dict[str, str] = {}
        for error in self._errors:
            places |= {name: at for name, at in error.places.items() if name not in places}
        if places:
            raise NotGpt2Error(places, self._errors[0].advice)


@contextmanager
def following() -> Iterator[None]:
    """Refuse a module with an operation that cannot be replayed on other inputs."""
    try:
        with host.patching, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about our own trial inputs
            yield
    except (RuntimeError, IndexError) as error:
        raise seen(
            f"an operation that tracing cannot follow ({described(error)})",
            advice="What cannot be proven is not written. If it is a GPT-2, please report this.",
        ) from error
