"""What a model's text is made of: marks, steps and turns."""
