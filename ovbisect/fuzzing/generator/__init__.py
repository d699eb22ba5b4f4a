"""Valid, well-conditioned models from a seed. Importing this package fills the table of steps."""

from ovbisect.fuzzing.generator import arithmetic, layers, layouts, quantised, single_ops, state

__all__ = ["arithmetic", "layers", "layouts", "quantised", "single_ops", "state"]
