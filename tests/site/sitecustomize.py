"""Every Python that a test starts runs this first."""

import atexit
import gc
import os
import sys

import fork_server

# Collections during torch's import, and the last ones at exit, are a quarter of a short process's time.
gc.set_threshold(500_000)
# DeepSpeed would import torch's compiler, for an optimiser that we do not use.
if "prm_cli" in sys.orig_argv:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
fork_server.hand_over()
exec(os.environ.get(fork_server.FIRST, ""), {})
if "RANK" not in os.environ:  # a launcher's unforked ranks end as a user's do, to show any crash at exit
    atexit.register(gc.freeze)
# Each of Serve's workers would import pandas only because it is there; the `serve` extra has none.
if any(word.endswith("default_worker.py") for word in sys.orig_argv[:2]):
    sys.modules["pandas"] = None
