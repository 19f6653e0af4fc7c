"""One DeepSpeed loop, its objectives, and self-play."""
