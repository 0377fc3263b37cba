"""The physical tiles of a layer, as objects.

A layer has one `Crossbar`, in which a tile is a range of indices. `tile.Tile` is the public
interface of such a range. Its methods call the functions in the other modules of this package.
"""
