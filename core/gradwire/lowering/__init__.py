"""From a graph to fused loops over planned buffers, in terms that no backend owns."""
