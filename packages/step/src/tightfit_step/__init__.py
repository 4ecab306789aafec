"""Holds one memory limit over a running training job, whatever graphs its steps call."""

import lazy_loader

# Names are loaded on first use, so that reading a budget does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
