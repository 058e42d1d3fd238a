"""What the files of a Hugging Face folder are called."""

import re

from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.tokenization.finding import TOKENIZER_FILE
from hf_gpt2_port.tokenization.hf_files import CHAT_TEMPLATES

CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
WEIGHTS = "model.safetensors"
# Stands in for WEIGHTS when they are sharded. With both there, transformers ignores this one.
SHARD_INDEX = "model.safetensors.index.json"
# Each stem with its suffix, in the order in which transformers prefers them.
WEIGHT_FILES = {
    "model": "safetensors",
    "pytorch_model": "bin",
    "tf_model": "h5",
    "flax_model": "msgpack",
}
ANY_WEIGHTS = re.compile(
    rf"({'|'.join(WEIGHT_FILES)})(-\d+-of-\d+)?\.({'|'.join(WEIGHT_FILES.values())})(\.index\.json)?"
)
# With peft installed, from_pretrained follows an adapter to another base model.
ADAPTER_FILES = re.compile(r"adapter_(config\.json|model\.(safetensors|bin))")
# transformers reads whichever of these it finds, so a stale one changes the model.
SIDE_FILES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|vocab\.(json|txt)|merges\.txt|(tokenizer|spiece)\.model"
    rf"|chat_template\.jinja|{CHAT_TEMPLATES}/[^/]+\.jinja"
)
# What may describe a checkpoint, by its path from the checkpoint's folder or from one above.
DESCRIBES_A_CHECKPOINT = re.compile(
    rf"((assets/)?tokenizer/)?({TOKENIZER_FILE.pattern}|(\w+_)?config\.json|special_tokens[\w.]+"
    rf"|added_tokens\.json|chat_template\.jinja|{CHAT_TEMPLATES}/[^/]+\.jinja)"
    r"|([^/]+\.config|h?params|conversion|metadata|model\.weights)\.json"
    rf"|(common|meta)\.pt|data/[^/]+/({TOKENIZER_FILE.pattern})"
    rf"|[^/]+/{ADAPTER_CONFIG}"
)


def belongs_to_model(name: str) -> bool:
    """Tell whether a file of this name could affect what is loaded, or claims to describe it."""
    return name == conversion_json.NAME or any(
        p.fullmatch(name) for p in (SIDE_FILES, ANY_WEIGHTS, ADAPTER_FILES)
    )
