"""Reward functions and reward models, behind one interface."""
