"""The collectives of towers: their meeting, the link between ranks, and a file for each."""
