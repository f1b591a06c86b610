"""The rules by which the towers' values must fit each other, and the errors when they do not."""
