"""From statements on whole arrays to grids of tiles."""
