"""Contraction: docs/einsum.md

The planner knows no framework. `equation` parses, `axes` binds the labels to extents, and `order` picks the pairs.
`planner` turns each pair into `steps`, with `products` choosing the layouts and `draft` reaching them. Each backend's
`einsum_steps` runs them.
"""
