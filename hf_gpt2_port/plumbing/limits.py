"""What an untrusted file may ask for. Each limit is far above any real GPT-2 checkpoint."""

from hf_gpt2_port.errors import CheckpointError

ARCHIVE_MEMBERS = 100_000
ARCHIVE_BYTES = 256 * 2**30
# Weights hardly compress, so a larger ratio is a bomb. Small archives get a flat allowance.
ARCHIVE_RATIO = 100
ARCHIVE_ALLOWANCE = 256 * 2**20
SIDE_FILE_BYTES = 128 * 2**20
INDEX_BYTES = 16 * 2**20
PICKLE_BYTES = 256 * 2**20
PICKLE_STEPS = 4_000_000
NESTING = 32
ENTRIES = 200_000
NAME_LENGTH = 1024
AXES = 8
SLICES = 1024
LAYERS = 1024
AXIS_LENGTH = 2**24
COMPUTED_POSITIONS = 2**16
SYMBOLS = 2**16
MERGED_BYTES = 2**12
RULE_STEPS = 2**20
ODD_RULES = 1024
SEARCH_DEPTH = 5
SEARCH_FILES = 20_000


def enforce(file: object, what: str, value: int, limit: int) -> None:
    """Refuse a file that has more of something than the limit allows."""
    if value > limit:
        raise CheckpointError(
            f"{file} has {value:,} {what}, past the limit of {limit:,}.",
            "No GPT-2 checkpoint needs that many: check where the file came from.",
        )
