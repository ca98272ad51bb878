"""From a registry to steps."""
