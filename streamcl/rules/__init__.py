"""The rules that both the general engine and the fused loop follow, each with its constants.

A rule is a plain function of flat arrays, which it changes in place. The general engine compiles it
for numpy's arrays, and the fused loop for pointers. So it may index an array or take `array[i:]`,
and must be told every length. numba misreads some assignment expressions, so there are none.
"""
