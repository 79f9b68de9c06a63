"""The parts of shardkeep.dcp."""
