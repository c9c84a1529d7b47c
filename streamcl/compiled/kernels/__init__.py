"""The fused loop and the small network. They call the rules on the engine's own arrays.

`native` compiles them for pointers. No operation may be reordered, so a result is the same whether
the code was just compiled or came from the cache.
"""
