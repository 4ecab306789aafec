"""Reads a device's free memory. This is the only code that changes the CUDA allocator."""
