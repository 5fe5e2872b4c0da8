"""A page about one run or several, made from their folders alone. It needs no JAX."""
