"""Array maths, with no model and no config."""
