"""Arrays, devices and launches: all that happens around compiled code."""
