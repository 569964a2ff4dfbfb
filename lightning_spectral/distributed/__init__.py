"""Running a function on buckets of layers: in one process, on replicas, or on shards."""
