"""RLHF for language models in JAX and Flax.

Names are imported on first use, so `from jaxrlhf import gae` loads neither transformers nor Orbax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
