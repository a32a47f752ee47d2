"""From tiles to the program of one lane."""
