"""The scoring service, on Ray Serve. Only `app` imports Ray at the top; see `prm.cluster`."""
