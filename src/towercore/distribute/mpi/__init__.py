"""Towers and collectives over MPI, which moves the bytes while towercore's kernel adds them."""
