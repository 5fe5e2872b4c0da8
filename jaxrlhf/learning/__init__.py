"""What every kind of training shares on the devices: settings, the optimiser, accumulating gradients."""
