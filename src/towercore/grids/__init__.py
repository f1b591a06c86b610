"""Arrays that are cut into a grid of blocks: `ShardedArray`, `shard` and `map_overlap`."""
