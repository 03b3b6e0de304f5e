"""4-bit weights: the layouts of checkpoints, our packed order, and the models that hold them."""
