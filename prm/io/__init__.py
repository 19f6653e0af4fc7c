"""Files in, records out. Nothing here knows a task."""
