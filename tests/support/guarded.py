"""The work of a guarded child in the guard's own tests: run snippets, and say how each ended."""

import json
import os
from pathlib import Path

import cloudpickle

from hf_gpt2_port.live.guard import landlock
from hf_gpt2_port.live.guard.child import started
from hf_gpt2_port.live.guard.confining import confine


def run_guarded(snippets, project, exchange, setup="", **job):
    """Returns for each snippet the name of its exception, or "ok". `setup` precedes the guard."""
    exchange.mkdir(exist_ok=True)
    job |= {"snippets": snippets, "project": project, "exchange": exchange, "setup": setup}
    with started(__name__) as child:
        assert child.run(cloudpickle.dumps(job)) == 0, child.errors
    return json.loads((exchange / "endings.json").read_text())


def work(job, workspace):
    names, endings = {}, {}
    exec(job["setup"], names)
    if not job.get("has_landlock", True):
        landlock.version = lambda: 0
    project, allowed = job["project"], job.get("allow_network", False)
    guard = confine(workspace, job["exchange"], [project], allow_network=allowed)
    for name, snippet in job["snippets"].items():
        os.chdir(guard.copy.twin(project))
        try:
            exec(snippet, names)
            endings[name] = "ok"
        except BaseException as error:
            endings[name] = f"{type(error).__name__}: {error}"
    Path(job["exchange"], "endings.json").write_text(json.dumps(endings))
