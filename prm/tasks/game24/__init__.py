"""The Game of 24: combine four numbers with + - * / so that they make 24."""
