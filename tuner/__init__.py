"""Find the robust loss, and its parameters, for a classifier with noisy labels.

`__init__.pyi` lists the public names. Each is imported on first use, so that `tuner.make_loss`
loads neither Ray nor Optuna.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
