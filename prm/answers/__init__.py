"""Final answers in math: find one in a response, read all of it, and compare it with another."""
