"""The Triton kernels, one a file, and their launch configurations."""
