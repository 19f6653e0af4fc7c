"""Training examples: made from records, kept on disk, and drawn in batches."""
