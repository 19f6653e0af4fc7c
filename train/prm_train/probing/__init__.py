"""Training a probe: read a frozen model once, and fit a head to what was stored."""
