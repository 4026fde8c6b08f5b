"""Generate packed, cache-blocked, register-tiled code for contractions, following BLIS (Van Zee and van de Geijn).

for i, j, k:                      for each thread's partition of C, and each block of k and of j:
    C[i, j] += A[i, k] * B[k, j]      pack the block of B into strips, three vectors wide
                                      for each 8 rows of C, and each strip:
                                          microkernel: accumulate a tile in registers over k, then add it to C

A strip is the set of rows or columns of one register tile (a micro-panel in BLIS). K denotes the reduction loops.
"""
