"""The names that people give to a head count, and to other settings."""

import re
from pathlib import PurePath

HEAD_COUNT = re.compile(
    r"((gpt2?|model|transformer|decoder)_?)?((n|nb|nr|no|num|number)_?(of_)?)?"
    r"((att|attn|attention|q|query)_?)?(heads|head(_?(count|num))?)|nh"
)
# A number under any other name could be a head count too, since `h` or `k` are possible names.
SOMETHING_ELSE = re.compile(
    r"batch|\bb(s|sz)?\b|worker|iter|step|epoch|seed|device|gpu|rank|world|proc|thread|accum|layer"
    r"|block|context|ctx|seq|len|size|dim|emb|width|hidden|d_|vocab|token|sample|interval|every|log"
    r"|eval|save|print|freq|warm|patience|top|max|min|limit|start|end|index|idx|\b[ijt]\b|factor"
    r"|mult|ratio|depth|stride|offset|total|beam|kv|fold|run|keep|port|scale|class|label|expert"
)
# Settings that may differ from those of training, since the weights compute the same.
FREE_TO_CHANGE = re.compile(r"drop|device|dtype|flash|compile|checkpoint")
SETTINGS_STEM = re.compile(r"conf|cfg|setting|param|args|hyper|option|overrid", re.IGNORECASE)
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".py")


def is_head_count(name: object) -> bool:
    """Tell whether a variable, key or flag is named as a head count is."""
    last = re.split(r"[./]", str(name).strip("-+_"))[-1]
    return bool(HEAD_COUNT.fullmatch(last.lower().replace("-", "_")))


def may_be_head_count(name: str) -> bool:
    """Tell whether a name leaves it open that its number is a head count."""
    return is_head_count(name) or not SOMETHING_ELSE.search(name.lower())


def is_settings_file(path: str) -> bool:
    """Tell whether a file is named as one that holds settings is."""
    file = PurePath(path)
    is_named = SETTINGS_STEM.search(file.stem) and file.suffix in (".json", ".txt", ".pkl", "")
    return bool(is_named) or file.suffix in SETTINGS_SUFFIXES
