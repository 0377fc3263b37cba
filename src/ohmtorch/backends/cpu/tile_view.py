"""The description of a tile that the device functions of an MVM pass to each other."""

from typing import NamedTuple


class TileView(NamedTuple):
    """One tile and a range of vectors.

    The inputs are the tile's columns and the outputs its rows, or the reverse in a transposed MVM.
    """

    #: Unique among the tiles of the crossbar.
    flat_index: int
    #: The tile's indices along the output axis and along the input axis.
    output_tile: int
    input_tile: int
    #: Line indices in the weight matrix of the crossbar.
    first_output: int
    first_input: int
    output_count: int
    input_count: int
    first_vector: int
    vector_count: int
    #: The group of a grouped convolution.
    group: int
