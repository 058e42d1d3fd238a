"""`download`: OpenAI's original files."""

import shlex
from dataclasses import dataclass
from typing import Unpack

from hf_gpt2_port.errors import OutputError
from hf_gpt2_port.options import DownloadOptions, LocalPath
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.plumbing.paths import output_path
from hf_gpt2_port.plumbing.progress import showing
from hf_gpt2_port.report import Result
from hf_gpt2_port.sources.openai_release import download_release


@dataclass(frozen=True, repr=False)
class Download(Result):
    """Where the files are. `str` gives the summary that the command prints."""

    output: str

    def __str__(self) -> str:
        return (
            f"{self.output} is complete, and passes its checksums. To convert it:\n\n"
            f"gpt2-port convert -i {shlex.quote(self.output)} -o out/"
        )


@checked
def download(size: str, output: LocalPath, **options: Unpack[DownloadOptions]) -> Download:
    """Download and check OpenAI's files of this size, to the folder `output/size`."""
    try:
        with showing(bool(options.get("progress"))):
            folder = download_release(size, output_path(output), options.get("base_url"))
        return Download(str(folder))
    except OSError as error:
        raise OutputError(
            f"Could not write to {output}: {error.strerror or error}. Check its free space and "
            "permissions, then run again to resume."
        ) from error
