"""The ways into the training loops of Megatron-LM and Megatron-Bridge."""
