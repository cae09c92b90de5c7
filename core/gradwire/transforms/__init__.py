"""Graph-to-graph transforms: derivatives and batching."""
