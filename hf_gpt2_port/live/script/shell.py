"""Shell commands, which are never run, and IPython's magics, of which a few are."""

import importlib
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.names import is_settings_file
from hf_gpt2_port.live.script.own_code import OwnCode

# These show, fetch or tidy up. What they fetched is there by now, or the script will miss it.
HARMLESS = re.compile(
    r"((python3? -m |uv )?pip3?|conda|mamba|apt(-get)?|sudo apt(-get)?|wget|curl|gdown|kaggle|unzip"
    r"|tar|gunzip|mkdir|rm|rmdir|cd|ls|pwd|cat|head|tail|wc|echo|grep|du|df|free|which|tree|find"
    r"|clear|cls|date|exit|nvidia-smi|nvcc|uname|lscpu|python3? (-V|--version)|#.*"
    r"|git (clone|rev-parse|describe|status|log|diff|branch))( .*)?"
)
SHELLS = ("bash", "sh", "script", "system", "sx", "python", "python3")
CHANGING_VARIABLES = ("store", "reset", "recall", "rerun", "paste", "dotenv")


def could_change_settings(command: str) -> bool:
    """Tell whether a shell command could have changed what the script then reads."""
    for part in filter(None, map(str.strip, re.split(r"[\n;|]|&&", command))):
        writes = re.search(r">\s*(\S+)", part)
        copies = re.match(r"(cp|mv|ln) ", part)
        targets = part.split()[1:] if copies else [writes[1]] if writes else []
        if any(map(is_settings_file, targets)) or not (copies or HARMLESS.fullmatch(part)):
            return True
    return False


class Shell:
    """What `get_ipython()` returns to the script."""

    def __init__(
        self,
        code: OwnCode,
        journal: Journal,
        local_path: Callable[[str], str],
        run_file: Callable[[Path, list[str], bool], None],
    ) -> None:
        self._code, self._journal = code, journal
        self._local_path, self._run_file = local_path, run_file

    def system(self, command: str) -> list[str]:
        """Skip a shell command, and return no lines of output."""
        program = "".join(command.split()[:1])  # the rest may hold a password
        what = f"{self._code.place()}: the command {program} was not run"
        self._journal.skip(what, could_change_settings=could_change_settings(command))
        return []

    getoutput = system

    def run_line_magic(self, name: str, line: str) -> None:
        """Carry out %run, %env and %cd, and skip any other."""
        if name == "run":
            words = shlex.split(line, comments=True)
            start = next(n for n, word in enumerate(words) if not word.startswith("-"))
            path = Path(self._local_path(words[start]))
            path = path if path.suffix else path.with_suffix(".py")
            self._run_file(path, words[start + 1 :], "-i" in words[:start])
        elif name in ("env", "set_env") and (setting := re.fullmatch(r"(\w+) *[= ] *(.*)", line)):
            os.environ[setting[1]] = setting[2]
        elif name == "cd" and line:
            folder = Path(self._local_path(line.strip("'\""))).expanduser()
            if folder.is_dir():
                os.chdir(folder)
            else:  # the notebook now lies in what it once cloned or mounted
                self._journal.skip(f"{self._code.place()}: %cd found no such folder")
        elif name in CHANGING_VARIABLES:
            what = f"{self._code.place()}: %{name} was not run"
            self._journal.skip(what, could_change_settings=True)

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        """Carry out %%writefile, and skip any other."""
        if name in ("writefile", "file"):
            *options, file = shlex.split(line)
            mode = "a" if {"-a", "--append"} & set(options) else "w"
            with Path(self._local_path(file)).open(mode, encoding="utf-8") as written:
                written.write(cell.rstrip("\n") + "\n")
            importlib.invalidate_caches()
        elif name in SHELLS:
            self.system(cell)
