"""The parts of `shardkeep.transformers`."""
