"""The gateway: routes, keys, limits and metrics."""
