"""The interfaces between the core and a framework's adapter, and the registry of adapters."""
