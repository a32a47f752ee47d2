"""The instruction table of gfx90a, gfx942 and gfx950."""
