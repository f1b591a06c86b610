capsule: object
addresses: dict[str, int]
