"""PPO as pure functions of an explicit state. `step.py` shows the whole algorithm."""
