"""A stub CUDA driver for tests. It offers the `nullgpu` command and two pytest marks."""
