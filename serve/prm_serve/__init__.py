"""The scoring service, on Ray Serve. Its `app`, gateway and replica import Ray; see `prm.cluster` first."""
