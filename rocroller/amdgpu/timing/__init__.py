"""A cycle model of one compute unit, and of a launch built on it. `costs` has the figures of single instructions."""
