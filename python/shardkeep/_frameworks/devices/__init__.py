"""What the adapters share to reach a GPU: the copies that the core asks for, and their check."""
