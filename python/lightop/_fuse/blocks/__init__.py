"""Fuses the runs of layers in Paddle's and OneFlow's models that a Sequential or a block's own code proves.

`kit` is an adapter's `_rules.parts`, which names the kind of each layer, reads its options and says when fusing pays.
"""
