"""What is built on the compiler and the emulator together."""
