"""Which lanes hold each tile, and how tiles move between layouts."""
