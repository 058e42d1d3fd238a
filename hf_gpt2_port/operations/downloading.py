"""`download`: OpenAI's original files."""

import shlex
from dataclasses import asdict, dataclass
from typing import Any

from hf_gpt2_port.errors import OutputError
from hf_gpt2_port.options import PathLike
from hf_gpt2_port.paths import output_path
from hf_gpt2_port.progress import showing
from hf_gpt2_port.sources.openai_release import download_release


@dataclass(frozen=True)
class Download:
    output: str

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return (
            f"{self.output} is complete, and passes its checksums. To convert it:\n\n"
            f"gpt2-port convert -i {shlex.quote(self.output)} -o out/"
        )


def download(
    size: str, output: PathLike, *, base_url: str | None = None, progress: bool = False
) -> Download:
    try:
        with showing(progress):
            return Download(str(download_release(size, output_path(output), base_url)))
    except OSError as error:
        raise OutputError(
            f"Could not write to {output}: {error.strerror or error}. Check its free space and "
            "permissions, then run again to resume."
        ) from error
