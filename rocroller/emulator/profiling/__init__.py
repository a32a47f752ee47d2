"""Explains a kernel's speed: the emulator traces a few workgroups, and the cycle model times them."""
