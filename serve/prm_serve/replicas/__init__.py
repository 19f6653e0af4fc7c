"""The copies of the scorer, and how work reaches them."""
