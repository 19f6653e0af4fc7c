"""The DeepSpeed loop, its ranks, and the folder that it resumes from."""
