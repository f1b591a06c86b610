"""A model's operations and their loop, the losses, and the optimizers' update."""
