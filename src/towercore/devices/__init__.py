"""Device names, the topology of the machine, and the binding of threads and memory."""
