"""The names of the files in a Hugging Face folder that several packages deal with."""

CARD = "README.md"
ADAPTER_CONFIG = "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"
WEIGHTS = "model.safetensors"
# Stands in for WEIGHTS when they are sharded. With both there, transformers ignores this one.
SHARD_INDEX = "model.safetensors.index.json"
