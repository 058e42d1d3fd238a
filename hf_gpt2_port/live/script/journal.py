"""What went otherwise than when the model was trained, as far as we can see."""

from dataclasses import dataclass, field


@dataclass
class Journal:
    """Sentences about one run of a script. Each names a file and a line, and may hold paths."""

    # For the summary: all that was skipped or changed.
    skipped: list[str] = field(default_factory=list)
    # Reasons to think that the head count may not be the one that was trained.
    doubts: list[str] = field(default_factory=list)
    # Each statement that failed, with what the user can do about it.
    failures: list[tuple[str, str]] = field(default_factory=list)
    # Relative paths that the script looked for in vain. They may be there from another folder.
    missed_paths: list[str] = field(default_factory=list)
    read_paths: set[str] = field(default_factory=set)  # of the files that the script itself opened
    asked_for_device: bool = False
    is_out_of_order: bool = False  # whether a notebook was run otherwise than from top to bottom

    def skip(self, what: str, *, could_change_settings: bool = False) -> None:
        """Note something that did not happen as the script says."""
        if what not in self.skipped:
            self.skipped.append(what)
        if could_change_settings:
            self.doubt(what)

    def doubt(self, reason: str) -> None:
        """Note a reason to doubt the head count."""
        if reason not in self.doubts:
            self.doubts.append(reason)
