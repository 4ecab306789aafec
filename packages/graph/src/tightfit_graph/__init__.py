"""Joint graphs as plain data, and schedules as forward and backward graphs."""

import lazy_loader

# Each name in __init__.pyi loads on first use, so importing `Problem` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
