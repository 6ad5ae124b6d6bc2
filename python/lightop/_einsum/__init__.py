"""The einsum planner, which knows no framework.

`equation` parses, `axes` binds the labels to extents, and `order` picks the pairs. `planner` turns each pair into
`steps`, with `products` choosing the layouts and `draft` reaching them. Each adapter's `_einsum_steps` runs them.
"""
