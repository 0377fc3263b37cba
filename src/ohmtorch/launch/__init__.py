"""Launch lists: work is planned once for each input signature, and later calls only launch it.

A planning function is ordinary Python that allocates scratch memory, launches kernels and calls
host steps. `LaunchList` runs it once on placeholders, and keeps the steps that it took. A
placeholder has a shape and an address but supports no arithmetic, so a PyTorch call outside a
`host_step` raises `TypeError` and cannot be left out of the list by mistake.
"""
