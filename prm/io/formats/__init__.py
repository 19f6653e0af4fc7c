"""One row of another tool's file, as our records."""
