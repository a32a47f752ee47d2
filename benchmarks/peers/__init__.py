"""Other compilers' versions of our benchmark kernels."""
