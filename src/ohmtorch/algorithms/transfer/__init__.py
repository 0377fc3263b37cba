"""The engine that Tiki-Taka, TTv2 and AGAD share. Mixed precision and refresh reuse its parts.

Terms:
    line: A column of a tile, or a row if transfers go by rows.
    event: The reads that follow one sample. It covers one or more consecutive lines of a tile.
    visit: One read of one line, and the write that results from it.
    sweep: One visit of every line of a tile.
    stage: The transfers from one array to the next.
"""
