"""The compiled code. Each function mirrors one of the general engine's, which it names.

It works in place on the engine's own arrays, through plain pointers. No operation may be reordered,
so a result is the same whether the code was just compiled or came from the cache. numba
misreads some assignment expressions, so there are none.
"""
