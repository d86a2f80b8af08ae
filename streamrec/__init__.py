"""Stream TFRecord files into numpy tensors and async sinks, without TensorFlow."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each loads on first use, which keeps this import quick.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
