"""Stand-ins for the GPU drivers' shared libraries, which the vendors' own Python bindings load and call."""
