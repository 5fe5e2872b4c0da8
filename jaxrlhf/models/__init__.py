"""Flax Linen models. They have no dropout, and compute in the dtype of the weights that they are given."""
