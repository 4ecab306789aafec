"""A torch.compile backend that trains inside a memory budget."""

import lazy_loader

# Each name in __init__.pyi loads on first use, so reading a spec does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
