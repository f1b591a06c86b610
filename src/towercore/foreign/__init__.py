"""What towercore knows of values that are no plain arrays, such as masks, labels and units."""
