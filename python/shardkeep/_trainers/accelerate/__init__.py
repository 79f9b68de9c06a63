"""The objects that Accelerate prepares. The Trainer builds on them too."""
