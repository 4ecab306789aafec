"""A stub CUDA driver for tests. It offers the `nullgpu` command and the pytest marks."""
