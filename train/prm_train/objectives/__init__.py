"""An objective turns a batch into a loss."""
