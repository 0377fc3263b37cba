"""Training algorithms: device arrays, pulse trains, and the rules that update a crossbar.

A settings class, such as `TransferCompound`, builds an `Algorithm`. The algorithm holds kernels but
no state: the crossbar passes its buffers and the values of one launch as `Operands`. Methods that
take a `ctx` are kernel functions, which a back end evaluates for each cell.
"""
