"""Records, the files that hold them, and the splitting of text into steps."""
