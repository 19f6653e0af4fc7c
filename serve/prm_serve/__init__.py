"""The scoring service, on Ray Serve. `app`, `gateway` and `replica` import Ray; see `prm.cluster` first."""
