"""The checks of `shardkeep doctor` that need a framework: the ranks' network, and a GPU."""
