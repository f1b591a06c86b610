"""The collectives: how towers meet, and how their trees reach each other."""
