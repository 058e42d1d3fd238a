"""From a Checkpoint to transformers' model, config, shards and card."""
